"""CPC first. Then, in rounds, a student predicts its teacher's clusters from perturbed audio.

The first teacher is the CPC network, and each later one is the student as the round before left it.
"""

import copy
import math

import torch
from torch import Tensor
from torch.nn import functional as F

from ..clustering import kmeans
from ..cpc import CPC
from ..layers.blocks import hidden_spans, normalise, standardise
from ..layers.spectrum import Perturbation
from ..layers.student import real_positions
from ..settings import SAMPLE_RATE, LossSettings
from .base import Inputs, Sampler, Totals, total
from .infonce import Contrastive

CLUSTER_SECONDS, KMEANS_ROUNDS, BALANCING_ROUNDS = 4, 12, 2  # the seconds are per cluster
VOICE_SAMPLES, VOICE_WINDOWS = 6 * SAMPLE_RATE, (128, 12_000)
VOICE_SHARE = 8  # one window to fit the voice on for every so many that CPC trained on


class Refinement(Contrastive):
    centroids: Tensor

    def __init__(self, model: CPC, settings: LossSettings) -> None:
        super().__init__(model, settings)
        self.teacher = copy.deepcopy(model.student).requires_grad_(False)
        self.change = Perturbation(settings.warp, settings.colour)
        width = max(model.settings.student_width, model.settings.context_dim)
        self.register_buffer("centroids", torch.zeros(model.settings.clusters, width))

    def phase_ends(self) -> list[float]:
        share, rounds = self.settings.cpc_share, self.settings.rounds
        return [share + (1 - share) * number / rounds for number in range(rounds + 1)]

    def first_phase(self) -> int:
        return int(self.model.student.is_trained)

    def resume_phase(self, phase: int) -> None:
        self.phase, self.follows_student = phase, bool(self.teacher.is_trained)

    @torch.no_grad()
    def begin_phase(self, phase: int, sample: Sampler, windows_so_far: int) -> None:
        model, student = self.model, self.model.student
        self.teacher.load_state_dict(student.state_dict())
        self.resume_phase(phase)
        frames = []
        for audio in sample(len(self.centroids) * CLUSTER_SECONDS // 2, 2 * SAMPLE_RATE):
            targets, real = self._targets(audio, model.power(audio))
            frames.append(targets[:, ::2][real[:, ::2, 0] > 0])
        x = torch.cat([*frames, frames[0].new_zeros(1, frames[0].shape[1])])  # silence alone gives no frames
        self.centroids[:, : x.shape[1]] = F.normalize(kmeans(x, len(self.centroids), KMEANS_ROUNDS), dim=1)
        student.head.reset_parameters()
        student.is_trained.fill_(1)
        if not model.voice.is_trained:
            count = min(max(windows_so_far // VOICE_SHARE, VOICE_WINDOWS[0]), VOICE_WINDOWS[1])
            model.voice.fit(map(model.power, sample(count, VOICE_SAMPLES)))

    @torch.no_grad()
    def _targets(self, audio: Tensor, power: Tensor) -> tuple[Tensor, Tensor]:
        model = self.model
        hidden = self.teacher(power) if self.follows_student else model.context(audio)
        real = real_positions(power, model.settings.stride)
        with torch.autocast(audio.device.type, enabled=False):
            return F.normalize(standardise(hidden.float(), real), dim=2), real

    def forward(self, batch: Inputs) -> Totals:
        if not self.phase:
            return super().forward(batch)
        student, power = self.model.student, self.model.power(batch.audio)
        targets, real = self._targets(batch.audio, power)
        real, cosines = real.flatten(), targets.flatten(0, 1) @ self.centroids[:, : targets.shape[2]].T
        masked = hidden_spans(len(targets), targets.shape[1], self.settings.mask, power.device)
        weights = real * torch.where(masked.flatten(), 1, self.settings.unmasked_weight)
        shares = balanced(cosines.float() / self.settings.softness, real, weights)
        hidden = student(
            power if batch.augmented is None else self.model.power(batch.augmented), self.change, masked
        )
        scores = student.head(normalise(hidden)).flatten(0, 1).log_softmax(1, dtype=torch.float32)
        count, clusters = weights.sum(), len(self.centroids)
        totals = {"loss": total(-(scores * shares).sum(), count)}
        totals["loss.chance"] = total(count * math.log(clusters), count)
        if not self.training:
            totals["accuracy"] = total(((scores.argmax(1) == shares.argmax(1)) * weights).sum(), count)
            totals["accuracy.chance"] = total(count / clusters, count)
        return totals


def balanced(scores: Tensor, real: Tensor, weights: Tensor) -> Tensor:
    """Each row's weight, shared among clusters that the real rows use about equally (Caron et al. 2020)."""
    with torch.autocast(scores.device.type, enabled=False):
        shares, rows = scores.softmax(1), real
        for _ in range(BALANCING_ROUNDS):
            columns = 1 / (rows @ shares + 1e-12)
            rows = real / (shares @ columns)
        return shares.mul_(columns).mul_((rows * weights)[:, None])
