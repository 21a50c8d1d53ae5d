"""Front ends: `[batch, samples]` to standardised `[batch, time, channels]`, in float32."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchaudio.functional import create_dct
from torchaudio.transforms import MelSpectrogram

from ..settings import FRAME, MEL_REACH, MEL_WINDOW, MELS, SAMPLE_RATE, ModelSettings


class Frontend(nn.Module):
    """Standardises with fixed statistics of the training audio, so no frame sees another's."""

    mean: Tensor
    deviation: Tensor
    floor = 0.25  # of the largest deviation: bands that telephone speech leaves empty must not be blown up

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
        self.deviation.copy_(deviation.clamp(min=max(self.floor * deviation.max().item(), 1e-6)))


class Waveform(Frontend):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(1)

    def measure(self, audio: Tensor) -> Tensor:
        return audio[..., None]


class LogMel(Frontend):
    """Frame t is a 25 ms window centred on the audio from 10t to 10t + 10 ms."""

    def __init__(self, settings: ModelSettings | None = None) -> None:
        super().__init__(MELS)
        self.mel_floor = (settings or ModelSettings()).mel_floor
        with torch.device("cpu"):  # torchaudio looks at its filters' values, which "meta" does not have
            self.mel = MelSpectrogram(SAMPLE_RATE, MEL_WINDOW, hop_length=FRAME, n_mels=MELS, center=False)

    def measure(self, audio: Tensor) -> Tensor:
        return (
            self.power(F.pad(audio, (MEL_REACH, MEL_REACH))) @ self.mel.mel_scale.fb + self.mel_floor
        ).log()

    def power(self, audio: Tensor) -> Tensor:
        """Equals torchaudio's spectrogram, without its slow complex magnitude."""
        spectrum = torch.fft.rfft(audio.unfold(1, MEL_WINDOW, FRAME) * self.mel.spectrogram.window)
        return spectrum.real.square() + spectrum.imag.square()


class Cepstra(Frontend):
    """The first cosine coefficients of standardised log-mels: the envelope, without the harmonics."""

    basis: Tensor
    floor = 0.01

    def __init__(self, count: int) -> None:
        super().__init__(count)
        with torch.device("cpu"):
            self.register_buffer("basis", create_dct(count, MELS, "ortho").contiguous(), persistent=False)

    def measure(self, mels: Tensor) -> Tensor:
        return mels @ self.basis


FRONTENDS = {"logmel": LogMel, "waveform": Waveform}
