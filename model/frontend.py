"""Front ends: `[batch, samples]` to standardised `[batch, time, channels]`, in float32."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchaudio.transforms import MelSpectrogram

from .settings import FRAME, MEL_WINDOW, MELS, SAMPLE_RATE

MEL_FLOOR = 1e-6
MEL_REACH = (MEL_WINDOW - FRAME) // 2


class Frontend(nn.Module):
    """Standardises with fixed statistics of the training audio, so no frame sees another's."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("deviation", torch.ones(channels))

    def measure(self, audio: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, audio: Tensor) -> Tensor:
        with torch.autocast(audio.device.type, enabled=False):
            return (self.measure(audio) - self.mean) / self.deviation

    def calibrate(self, clips: list[Tensor]) -> None:
        values = torch.cat([self.measure(clip[None])[0] for clip in clips])
        deviation = values.std(0)
        self.mean.copy_(values.mean(0))
        # Bands that the corpus leaves empty, as telephone speech does, must not be blown up.
        self.deviation.copy_(deviation.clamp(min=max(0.25 * deviation.max().item(), 1e-6)))


class Waveform(Frontend):
    def __init__(self) -> None:
        super().__init__(1)

    def measure(self, audio: Tensor) -> Tensor:
        return audio[..., None]


class LogMel(Frontend):
    """Frame t is a 25 ms window centred on the audio from 10t to 10t + 10 ms."""

    def __init__(self) -> None:
        super().__init__(MELS)
        self.mel = MelSpectrogram(SAMPLE_RATE, MEL_WINDOW, hop_length=FRAME, n_mels=MELS, center=False)

    def measure(self, audio: Tensor) -> Tensor:
        return (self.power(F.pad(audio, (MEL_REACH, MEL_REACH))) @ self.mel.mel_scale.fb + MEL_FLOOR).log()

    def power(self, audio: Tensor) -> Tensor:
        """Equals torchaudio's spectrogram, without its slow complex magnitude."""
        spectrum = torch.fft.rfft(audio.unfold(1, MEL_WINDOW, FRAME) * self.mel.spectrogram.window)
        return spectrum.real.square() + spectrum.imag.square()


FRONTENDS = {"logmel": LogMel, "waveform": Waveform}
