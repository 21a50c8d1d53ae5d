"""CPC's front ends: `[batch, samples]` to standardised `[batch, time, channels]`, in float32."""

import torch
from torch import Tensor, nn
from torchaudio.functional import melscale_fbanks

from cpc_speech.model.layers.masks import frame_masks
from cpc_speech.model.layers.spectrum import BINS, NYQUIST, NormalisedCepstra, Spectrogram, cosine_basis
from cpc_speech.model.networks.settings import CPCSettings
from cpc_speech.model.settings import MELS, SAMPLE_RATE


class Frontend(nn.Module):
    """Standardises with fixed statistics of the training audio, so no frame sees another's."""

    mean: Tensor
    deviation: Tensor
    floor = 0.25  # of the largest deviation: bands that telephone speech leaves empty must not be blown up
    streams = True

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
    def __init__(self, settings: CPCSettings) -> None:
        super().__init__(1)

    def measure(self, audio: Tensor) -> Tensor:
        return audio[..., None]


class LogMel(Frontend):
    """With HTK's filters, as the usual log-mel and MFCC baselines have them."""

    filters: Tensor

    def __init__(self, settings: CPCSettings | None = None) -> None:
        super().__init__(MELS)
        self.mel_floor = (settings or CPCSettings()).mel_floor
        self.spectrogram = Spectrogram()
        with torch.device("cpu"):  # torchaudio looks at its filters' values, which "meta" does not have
            filters = melscale_fbanks(BINS, 0, NYQUIST, MELS, SAMPLE_RATE)
        self.register_buffer("filters", filters, persistent=False)

    def measure(self, audio: Tensor) -> Tensor:
        return (self.spectrogram(audio) @ self.filters + self.mel_floor).log()


class Centred(Frontend):
    """Mean-normalised cepstra. They depend on the whole utterance, and need no statistics of the corpus."""

    streams = False

    def __init__(self, settings: CPCSettings) -> None:
        bands = NormalisedCepstra.BANDS
        super().__init__(min(settings.cepstra or bands, bands))
        self.normalise_over = settings.normalise_over
        self.spectrogram = Spectrogram(remove_offset=settings.normalise_over == "speech")
        self.cepstra = NormalisedCepstra(self.channels)

    def forward(self, audio: Tensor) -> Tensor:
        power = self.spectrogram(audio)
        return self.cepstra(power, frame_masks(power, self.normalise_over))

    def calibrate(self, clips: list[Tensor]) -> None:
        pass


class Cepstra(Frontend):
    """The first cosine coefficients of log-mels: the spectral envelope, without the harmonics."""

    basis: Tensor
    floor = 0.01

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self.register_buffer("basis", cosine_basis(count, MELS), persistent=False)

    def measure(self, mels: Tensor) -> Tensor:
        return mels @ self.basis


FRONTENDS = {"logmel": LogMel, "centred": Centred, "waveform": Waveform}
