"""Front ends: `[batch, samples]` to standardised `[batch, time, channels]`, in float32."""

import torch
from torch import Tensor, nn
from torchaudio.transforms import MelSpectrogram

from ..settings import FRAME, MEL_WINDOW, MELS, SAMPLE_RATE, ModelSettings
from .spectrum import BANDS, CentredCepstra, Power, cosine_basis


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

        self.power = Power()

    def measure(self, audio: Tensor) -> Tensor:
        return (self.power(audio) @ self.mel.mel_scale.fb + self.mel_floor).log()


class Centred(Frontend):
    """It looks at the whole utterance, and needs no statistics of the corpus."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(min(settings.cepstra or BANDS, BANDS))
        self.power, self.cepstra = Power(), CentredCepstra(self.channels)

    def forward(self, audio: Tensor) -> Tensor:
        return self.cepstra(self.power(audio))

    def calibrate(self, clips: list[Tensor]) -> None:
        pass


class Cepstra(Frontend):
    """The first cosine coefficients of standardised log-mels: the envelope, without the harmonics."""

    basis: Tensor
    floor = 0.01

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self.register_buffer("basis", cosine_basis(count, MELS), persistent=False)

    def measure(self, mels: Tensor) -> Tensor:
        return mels @ self.basis


FRONTENDS = {"logmel": LogMel, "centred": Centred, "waveform": Waveform}
