"""Spectra whose level does not matter: each is relative to its utterance, or its window in training.

Frames of digital silence, which padding is, count in no statistic.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchaudio.functional import create_dct

from ..settings import FRAME, MEL_REACH, MEL_WINDOW, SAMPLE_RATE

BANDS, LOWEST, HIGHEST = 40, 40, 7800
KNEE = 4800  # in Hz: above it, a warp bends back to the Nyquist frequency
BAND_FLOOR, FLOOR = 5e-4, 2e-5  # of a band's mean energy, and of all bands'
COLOURS = 5


class Power(nn.Module):
    """`[batch, samples]` to `[batch, frames, bins]`. Frame t is 25 ms centred on 10t to 10t + 10 ms."""

    window: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("window", torch.hann_window(MEL_WINDOW), persistent=False)

    def forward(self, audio: Tensor) -> Tensor:
        spectrum = torch.fft.rfft(
            F.pad(audio, (MEL_REACH, MEL_REACH)).unfold(1, MEL_WINDOW, FRAME) * self.window
        )
        return spectrum.real.square().addcmul_(spectrum.imag, spectrum.imag)


def mel_filters(edges: Tensor, warp: Tensor) -> Tensor:
    """`[warps, bins, bands]` triangles of equal area, for frequencies scaled by each of `[warps, 1]`."""
    nyquist, knee = SAMPLE_RATE / 2, KNEE * warp.clamp(max=1) / warp
    hertz = torch.linspace(0, nyquist, MEL_WINDOW // 2 + 1, device=warp.device)
    above = nyquist - (nyquist - hertz) * (nyquist - knee * warp) / (nyquist - knee)
    hertz = torch.where(hertz < knee, hertz * warp, above)[..., None]
    rising, falling = (hertz - edges[:-2]) / edges[:-1].diff(), (edges[2:] - hertz) / edges[1:].diff()
    return F.normalize(torch.minimum(rising, falling).clamp(min=0), 1, 1)


def mel_edges(bands: int, lowest: float, highest: float) -> Tensor:
    # The device is named because loading a Hugging Face model makes `linspace` ignore the default one.
    ends = math.log1p(lowest / 700), math.log1p(highest / 700)
    return 700 * torch.linspace(*ends, bands + 2, device=torch.get_default_device()).expm1()


def cosine_basis(count: int, bands: int) -> Tensor:
    with torch.device("cpu"):
        return create_dct(count, bands, "ortho").contiguous()


def masked_mean(x: Tensor, real: Tensor) -> Tensor:
    return (real.transpose(-1, -2) @ x) / real.sum(1, keepdim=True).clamp(min=1)


def audible(power: Tensor) -> Tensor:
    """`[batch, frames, 1]`: 1 for each frame that is not digital silence."""
    return power.detach().sum(2, keepdim=True).sign()


class Perturbation(NamedTuple):
    """Another vocal tract and another microphone, drawn for each window."""

    warp: float = 0  # the largest logarithm of the frequencies' scale
    colour: float = 0  # the deviation of each of a few smooth ripples in the log spectrum


class CentredCepstra(nn.Module):
    """From power spectra, with each band's mean logarithm removed."""

    edges: Tensor
    filters: Tensor
    basis: Tensor
    ripples: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        edges, lifter = (
            mel_edges(BANDS, LOWEST, HIGHEST),
            0.15 * torch.arange(1, count + 1, device="cpu").sqrt(),
        )
        self.register_buffer("edges", edges, persistent=False)
        self.register_buffer("filters", mel_filters(edges, torch.ones(1, 1))[0], persistent=False)
        self.register_buffer("basis", cosine_basis(count, BANDS) * lifter, persistent=False)
        self.register_buffer(
            "ripples", cosine_basis(1 + COLOURS, BANDS).T[1:] * (BANDS / 2) ** 0.5, persistent=False
        )

    def forward(self, power: Tensor, change: Perturbation | None = None) -> Tensor:
        with torch.autocast(power.device.type, enabled=False):
            if change:
                warps = power.new_empty(len(power), 1).uniform_(-change.warp, change.warp).exp()
                colours = (
                    torch.randn(len(power), 1, COLOURS, device=power.device) * change.colour @ self.ripples
                )
                mels = power @ (mel_filters(self.edges, warps) * colours.exp())
            else:
                mels = power @ self.filters
            real = audible(mels)
            means = masked_mean(mels, real)
            logs = (mels + (BAND_FLOOR * means + FLOOR * means.mean(2, keepdim=True) + 1e-30)).log()
            return (logs - masked_mean(logs, real)) @ self.basis * real
