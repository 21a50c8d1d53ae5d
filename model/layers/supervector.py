"""A GMM supervector: how a stretch of speech departs from a Gaussian mixture of all voices.

It is projected on its principal axes (Vestman and Kinnunen 2018). Fitting takes no gradient steps.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpc_speech.model.layers.masks import TINY, FrameMasks, masked_mean
from cpc_speech.model.layers.spectrum import Filterbank, cosine_basis

# Part of the stored format.
BANDS = 64
CEPSTRA = 24
FLOOR = 1e-7  # of the speech's mean energy
QUIET = 0.01  # of the mean energy: frames below it are not speech
RELEVANCE = 4  # frames that a component must gather before half of its departure is believed

FITTED_FRAMES = 60_000
EM_ROUNDS = 12


class Speech(NamedTuple):
    cepstra: Tensor  # [..., frames, cepstra], relative to the level of the speech
    mask: Tensor  # [..., frames, 1]: 1 for frames of speech


class Supervector(nn.Module):
    basis: Tensor
    weights: Tensor
    means: Tensor
    variances: Tensor
    centre: Tensor
    axes: Tensor

    def __init__(self, components: int, dim: int) -> None:
        super().__init__()
        self.filterbank = Filterbank(BANDS, 20, 7600)
        self.register_buffer("basis", cosine_basis(CEPSTRA, BANDS), persistent=False)
        self.register_buffer("weights", torch.ones(components, 1) / components)
        self.register_buffer("means", torch.randn(components, CEPSTRA))
        self.register_buffer("variances", torch.ones(components, CEPSTRA))
        self.register_buffer("centre", torch.zeros(components * CEPSTRA))
        self.register_buffer("axes", torch.randn(components * CEPSTRA, dim))

    def speech(self, power: Tensor, masks: FrameMasks) -> Speech:
        mels = self.filterbank(power)
        energy = mels.mean(2, keepdim=True)
        is_speech = (energy > QUIET * masked_mean(energy, masks.counted)).float()
        level = masked_mean(energy, is_speech) + TINY
        return Speech((mels / level + FLOOR).log() @ self.basis, is_speech)

    def statistics(self, speech: Speech) -> Tensor:
        """Baum-Welch statistics, `[..., components, cepstra + 1]`: each component's sum, then its count."""
        posteriors = self._posteriors(speech.cepstra) * speech.mask
        return posteriors.transpose(-1, -2) @ F.pad(speech.cepstra, (0, 1), value=1)

    def forward(self, statistics: Tensor) -> Tensor:
        return (self._supervectors(statistics) - self.centre) @ self.axes

    def _posteriors(self, x: Tensor) -> Tensor:
        precisions = 1 / self.variances
        spreads = self.means.square() * precisions + self.variances.log()
        constants = self.weights.log()[:, 0] - spreads.sum(1) / 2
        slopes = torch.cat([self.means * precisions, -precisions / 2], 1)
        scores = F.linear(torch.cat([x, x.square()], -1), slopes, constants)
        # Bounded, since numbers too small to be normal slow a CPU down.
        return (scores - scores.amax(-1, keepdim=True)).clamp(min=-30).softmax(-1)

    def _supervectors(self, statistics: Tensor) -> Tensor:
        sums = statistics[..., :-1]
        counts = statistics[..., -1:]
        departures = (sums - counts * self.means) * (self.weights / self.variances).sqrt()
        return F.normalize((departures / (counts + RELEVANCE)).flatten(-2), dim=-1)

    def scale_like(self, fitted: "Supervector") -> None:
        """Spread this unfitted mixture's random components over the cepstra that `fitted` covers."""
        centre = (fitted.weights * fitted.means).sum(0)
        spread = fitted.variances + (fitted.means - centre).square()
        self.variances[:] = (fitted.weights * spread).sum(0)
        self.means.mul_(self.variances.sqrt()).add_(centre)

    @torch.no_grad()
    def fit(self, utterances: Iterable[Speech]) -> None:
        """On batches of utterances, with no labels."""
        batches = list(utterances)
        frames = torch.cat([batch.cepstra[batch.mask[..., 0] > 0] for batch in batches])
        if len(frames) < 2:
            return
        self._fit_mixture(frames[torch.randint(len(frames), (min(len(frames), FITTED_FRAMES),))])
        self._fit_axes(batches)

    def _fit_mixture(self, frames: Tensor) -> None:
        self.means.copy_(frames[torch.randint(len(frames), (len(self.means),))])
        self.variances.copy_(frames.var(0) + 1e-3)  # narrower components would each claim one voice
        for _ in range(EM_ROUNDS):
            posteriors = self._posteriors(frames)
            counts = posteriors.sum(0)[:, None] + 1e-3
            self.weights.copy_(counts / len(frames))
            self.means.copy_(posteriors.T @ frames / counts)

    def _fit_axes(self, batches: list[Speech]) -> None:
        wholes, first_halves, second_halves = [], [], []
        for cepstra, mask in batches:
            is_late = mask.cumsum(1) > mask.sum(1, keepdim=True) / 2
            first = self.statistics(Speech(cepstra, mask * ~is_late))
            second = self.statistics(Speech(cepstra, mask * is_late))
            wholes.append(self._supervectors(first + second))
            first_halves.append(self._supervectors(first))
            second_halves.append(self._supervectors(second))

        vectors = torch.cat(wholes)
        self.centre.copy_(vectors.mean(0))
        dim = self.axes.shape[1]
        rank = min(dim, *vectors.shape)
        _, scales, axes = torch.svd_lowrank(vectors.sub_(self.centre), rank)

        # An axis counts as far as an utterance's two halves agree on it, and is half whitened.
        early = torch.cat([half @ axes for half in first_halves])
        late = torch.cat([half @ axes for half in second_halves])
        agreement = F.cosine_similarity(early - early.mean(0), late - late.mean(0), dim=0).clamp(min=0.01)
        whitening = (scales[0] / scales.maximum(0.01 * scales[0] + 1e-9)).sqrt()
        self.axes.copy_(F.pad(axes * agreement * whitening, (0, dim - rank)))
