"""Features for speakers: how the nearby audio departs from a Gaussian mixture of all voices.

The departures make a supervector, which is projected on its principal axes (Vestman and Kinnunen 2018).
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..settings import ModelSettings
from .spectrum import audible, cosine_basis, masked_mean, mel_edges, mel_filters

# Part of the stored format, like the constants of `spectrum.py`.
BANDS, CEPSTRA, FLOOR = 64, 24, 1e-7
EVERY, BLOCK, SPAN = 2, 20, 21  # every second frame counts, in blocks of 20 frames, over 21 blocks
QUIET = 0.01  # of the mean energy: frames below it are not speech
RELEVANCE = 4  # frames that a component must gather before half of its departure is believed
# Of fitting only.
FRAMES, ROUNDS = 60_000, 12


class Supervector(nn.Module):
    filters: Tensor
    basis: Tensor
    weights: Tensor
    means: Tensor
    variances: Tensor
    centre: Tensor
    axes: Tensor
    is_trained: Tensor

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        components, self.dim = settings.voice_components, settings.embedding_dim
        self.register_buffer(
            "filters", mel_filters(mel_edges(BANDS, 20, 7600), torch.ones(1, 1))[0], persistent=False
        )
        self.register_buffer("basis", cosine_basis(CEPSTRA, BANDS), persistent=False)
        self.register_buffer("weights", torch.ones(components, 1) / components)
        self.register_buffer("means", torch.randn(components, CEPSTRA))
        self.register_buffer("variances", torch.ones(components, CEPSTRA))
        self.register_buffer("centre", torch.zeros(components * CEPSTRA))
        self.register_buffer("axes", torch.randn(components * CEPSTRA, self.dim))
        self.register_buffer("is_trained", torch.zeros(()))

    def _cepstra(self, power: Tensor) -> tuple[Tensor, Tensor]:
        """Relative to the level of the speech, with which frames are speech."""
        mels = power[:, ::EVERY] @ self.filters
        energy = mels.mean(2, keepdim=True)
        speech = (energy > QUIET * masked_mean(energy, audible(energy))).float()
        return (mels / (masked_mean(energy, speech) + 1e-30) + FLOOR).log() @ self.basis, speech

    def _posteriors(self, x: Tensor) -> Tensor:
        precisions = 1 / self.variances
        constant = (
            self.weights.log()[:, 0] - (self.means.square() * precisions + self.variances.log()).sum(1) / 2
        )
        scores = F.linear(
            torch.cat([x, x.square()], -1), torch.cat([self.means * precisions, -precisions / 2], 1), constant
        )
        return (
            (scores - scores.amax(-1, keepdim=True)).clamp(min=-30).softmax(-1)
        )  # denormal numbers are slow

    def _sums(self, x: Tensor, speech: Tensor) -> Tensor:
        """Over the second last axis, per component: the cepstra, then the count."""
        return (self._posteriors(x) * speech).transpose(-1, -2) @ F.pad(x, (0, 1), value=1)

    def _supervectors(self, sums: Tensor) -> Tensor:
        counts = sums[..., -1:]
        departures = (sums[..., :-1] - counts * self.means) * (self.weights / self.variances).sqrt()
        return F.normalize((departures / (counts + RELEVANCE)).flatten(-2), dim=-1)

    def forward(self, power: Tensor) -> Tensor:
        with torch.autocast(power.device.type, enabled=False):
            batch, frames, _ = power.shape
            blocks = (
                x.reshape(batch, -1, BLOCK // EVERY, x.shape[2])
                for x in self._cepstra(F.pad(power, (0, 0, 0, (BLOCK - frames % BLOCK) % BLOCK)))
            )
            sums = self._sums(*blocks)
            numbers = torch.arange(sums.shape[1], device=power.device)
            is_near = ((numbers[:, None] - numbers).abs() <= SPAN // 2).float()
            voice = (self._supervectors((is_near @ sums.flatten(2)).view_as(sums)) - self.centre) @ self.axes
            return voice[:, :, None].expand(-1, -1, BLOCK, -1).flatten(1, 2)[:, :frames]

    @torch.no_grad()
    def fit(self, powers: Iterable[Tensor], rounds: int = ROUNDS) -> None:
        """On batches of utterances, with no labels. With no rounds it only takes the input's scale."""
        batches = [self._cepstra(power) for power in powers]
        x = torch.cat([cepstra[speech[..., 0] > 0] for cepstra, speech in batches])
        if len(x) < 2:
            return
        x = x[torch.randint(len(x), (min(len(x), FRAMES),))]
        self.means.copy_(x[torch.randint(len(x), self.means.shape[:1])])
        self.variances.copy_(x.var(0) + 1e-3)  # narrower components would each claim one voice
        for _ in range(rounds):
            posteriors = self._posteriors(x)
            counts = posteriors.sum(0)[:, None] + 1e-3
            self.weights.copy_(counts / len(x))
            self.means.copy_(posteriors.T @ x / counts)
        if rounds:
            self._fit_axes(batches)

    def _fit_axes(self, batches: list[tuple[Tensor, Tensor]]) -> None:
        vectors = torch.cat([self._supervectors(self._sums(*batch)) for batch in batches])
        self.centre.copy_(vectors.mean(0))
        _, scales, axes = torch.svd_lowrank(vectors.sub_(self.centre), rank := min(self.dim, *vectors.shape))

        def half(x: Tensor, speech: Tensor, which: bool) -> Tensor:
            is_late = speech.cumsum(1) > speech.sum(1, keepdim=True) / 2
            return self._supervectors(self._sums(x, speech * (is_late == which))) @ axes

        early, late = (torch.cat([half(*batch, which) for batch in batches]) for which in (False, True))
        # An axis counts as far as an utterance's two halves agree on it, and is half whitened.
        agreement = F.cosine_similarity(early - early.mean(0), late - late.mean(0), dim=0).clamp(min=0.01)
        gains = agreement * (scales[0] / scales.maximum(0.01 * scales[0] + 1e-9)).sqrt()
        self.axes.copy_(F.pad(axes * gains, (0, self.dim - rank)))
        self.is_trained.fill_(1)
