"""The one way from audio to cepstra: a power spectrogram, a mel filterbank, a logarithm, a cosine transform.

Networks differ only in their bands and in what they normalise on the way.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchaudio.functional import create_dct

from cpc_speech.model.layers.masks import TINY, FrameMasks, masked_mean
from cpc_speech.model.settings import FRAME, MEL_REACH, MEL_WINDOW, SAMPLE_RATE

BINS = MEL_WINDOW // 2 + 1
NYQUIST = SAMPLE_RATE / 2
VTLP_KNEE = 4800  # in Hz: above it, the warp bends back to the Nyquist frequency
BAND_FLOOR = 5e-4  # of a band's mean energy
OVERALL_FLOOR = 2e-5  # of all bands' mean energy
RIPPLES = 5  # the smooth shapes that a random equaliser is made of
STOP_BAND_GAIN = 1e-7
SHORTEST_SILENCE = 4  # zeros in a row; fewer are 16-bit samples that happen to be zero


class Fourier(nn.Module):
    """`[batch, samples]` to the power of each window, `[batch, frames, bins]`."""

    window: Tensor

    def __init__(self, hop: int) -> None:
        super().__init__()
        self.hop = hop
        self.register_buffer("window", torch.hann_window(MEL_WINDOW), persistent=False)

    def forward(self, audio: Tensor) -> Tensor:
        windows = F.pad(audio, (MEL_REACH, MEL_REACH)).unfold(1, MEL_WINDOW, self.hop)
        spectrum = torch.fft.rfft(windows * self.window)
        return spectrum.real.square().addcmul_(spectrum.imag, spectrum.imag)


class Spectrogram(nn.Module):
    """Power spectra in float32. Frame t is 25 ms centred on the audio from 10t to 10t + 10 ms."""

    def __init__(self, remove_offset: bool = False, every: int = 1) -> None:
        super().__init__()
        self.remove_offset = remove_offset
        self.fourier: nn.Module = Fourier(every * FRAME)

    def forward(self, audio: Tensor) -> Tensor:
        if self.remove_offset:
            is_audio = _outside_silence(audio.detach())  # padding stays zero
            offset = audio.sum(1, keepdim=True) / is_audio.sum(1, keepdim=True).clamp(min=1)
            audio = torch.addcmul(audio, -offset, is_audio)
        return self.fourier(audio)


def _outside_silence(audio: Tensor) -> Tensor:
    """0 for each sample of digital silence, and 1 for the others."""
    reach = SHORTEST_SILENCE - 1
    levels = F.pad(audio.abs(), (reach, reach))[:, None]
    peaks = F.max_pool1d(levels, SHORTEST_SILENCE, 1)
    lowest_peaks = -F.max_pool1d(-peaks, SHORTEST_SILENCE, 1)  # of the stretches that hold each sample
    return lowest_peaks[:, 0].sign()


def cosine_basis(count: int, bands: int) -> Tensor:
    """`[bands, count]`: from log-mels to their first cepstra."""
    with torch.device("cpu"):
        return create_dct(count, bands, "ortho").contiguous()


def mel_edges(bands: int, lowest: float, highest: float) -> Tensor:
    first = math.log1p(lowest / 700)
    last = math.log1p(highest / 700)
    # The device is named because loading a Hugging Face model makes `linspace` ignore the default one.
    return 700 * torch.linspace(first, last, bands + 2, device=torch.get_default_device()).expm1()


def mel_filters(edges: Tensor, warp: Tensor) -> Tensor:
    """`[warps, bins, bands]` triangles of equal area, for frequencies scaled by each of `[warps, 1]`."""
    hertz = torch.linspace(0, NYQUIST, BINS, device=warp.device)
    knee = VTLP_KNEE * warp.clamp(max=1) / warp
    above_knee = NYQUIST - (NYQUIST - hertz) * (NYQUIST - knee * warp) / (NYQUIST - knee)
    warped = torch.where(hertz < knee, hertz * warp, above_knee)[..., None]
    rising = (warped - edges[:-2]) / edges[:-1].diff()
    falling = (edges[2:] - warped) / edges[1:].diff()
    return F.normalize(torch.minimum(rising, falling).clamp(min=0), 1, 1)


class Perturbation(NamedTuple):
    """Another vocal tract, microphone and line, drawn for each window."""

    vtlp: float = 0  # the largest logarithm of the frequencies' scale
    equalisation: float = 0  # the deviation of each ripple in the log spectrum
    telephone: float = 0  # the share of windows that lose all but a telephone's band


class Filterbank(nn.Module):
    """Power spectra to mel energies."""

    edges: Tensor
    filters: Tensor
    ripples: Tensor

    def __init__(self, bands: int, lowest: float, highest: float) -> None:
        super().__init__()
        edges = mel_edges(bands, lowest, highest)
        ripples = cosine_basis(1 + RIPPLES, bands).T[1:] * (bands / 2) ** 0.5
        self.register_buffer("edges", edges, persistent=False)
        self.register_buffer("filters", mel_filters(edges, torch.ones(1, 1))[0], persistent=False)
        self.register_buffer("ripples", ripples, persistent=False)

    def forward(self, power: Tensor, perturbation: Perturbation | None = None) -> Tensor:
        if not perturbation:
            return power @ self.filters
        windows = len(power)
        warps = power.new_empty(windows, 1).uniform_(-perturbation.vtlp, perturbation.vtlp).exp()
        gains = self.random_equaliser(windows, perturbation.equalisation)
        if perturbation.telephone:
            gains = gains * self.random_telephone(windows, perturbation.telephone)
        return power @ (mel_filters(self.edges, warps) * gains)

    def random_equaliser(self, windows: int, strength: float) -> Tensor:
        """A gain for each band, `[windows, 1, bands]`."""
        heights = strength * torch.randn(windows, 1, RIPPLES, device=self.ripples.device)
        return (heights @ self.ripples).exp()

    def random_telephone(self, windows: int, share: float) -> Tensor:
        """Gains that pass from 0-300 Hz to 3.4-4 kHz in `share` of the windows, and all in the others."""
        low, high, chance = torch.rand(3, windows, 1, 1, device=self.edges.device)
        centres = self.edges[1:-1]
        passes = (centres > 300 * low) & (centres < 3400 + 600 * high)
        return torch.where(passes | (chance >= share), 1.0, STOP_BAND_GAIN)


def mean_normalised_log(mels: Tensor, masks: FrameMasks) -> Tensor:
    """Log-mels less each band's mean over the utterance, so that gain changes nothing. Padding is zero."""
    means = masked_mean(mels, masks.counted)
    floor = BAND_FLOOR * means + OVERALL_FLOOR * means.mean(2, keepdim=True) + TINY
    logs = (mels + floor).log()
    return (logs - masked_mean(logs, masks.counted)) * masks.padding


class NormalisedCepstra(nn.Module):
    """Power spectra to liftered cepstra, with cepstral mean normalisation."""

    BANDS = 40
    basis: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        self.filterbank = Filterbank(self.BANDS, 40, 7800)
        lifter = 0.15 * torch.arange(1, count + 1, device="cpu").sqrt()
        self.register_buffer("basis", cosine_basis(count, self.BANDS) * lifter, persistent=False)

    def forward(self, power: Tensor, masks: FrameMasks, perturbation: Perturbation | None = None) -> Tensor:
        with torch.autocast(power.device.type, enabled=False):
            return mean_normalised_log(self.filterbank(power, perturbation), masks) @ self.basis
