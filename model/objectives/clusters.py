"""Masked cluster prediction, as in HuBERT (Hsu et al. 2021), with soft targets.

From perturbed and time-masked audio, the student predicts the k-means clusters of a teacher's frames.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpc_speech.model.clustering import kmeans
from cpc_speech.model.layers.masks import draw_time_mask, standardise
from cpc_speech.model.networks.student import Student
from cpc_speech.model.objectives.base import Inputs, Objective, Totals, total
from cpc_speech.model.objectives.settings import ClusterSettings
from cpc_speech.model.objectives.teacher import Teacher
from cpc_speech.model.objectives.whole_batch import gather

KMEANS_ROUNDS = 12
SINKHORN_ROUNDS = 2


class ClusterPrediction(Objective):
    """It gives the student a new head, since the clusters are new."""

    model: Student
    settings: ClusterSettings
    centroids: Tensor

    def __init__(self, model: Student, settings: ClusterSettings, teacher: Teacher) -> None:
        super().__init__(model, settings)
        self.teacher = teacher
        model.add_head("clusters", settings.count)
        self.register_buffer("centroids", torch.zeros(settings.count, teacher.dim))

    def output_layers(self) -> list[nn.Module]:
        assert self.model.head
        return [self.model.head]

    @torch.no_grad()
    def fit_clusters(self, batches: Iterable[Inputs]) -> None:
        # One row of zeros, since silence gives no frames.
        frames = [self.centroids.new_zeros(1, self.teacher.dim)]
        for batch in batches:
            power = self.model.spectrogram(batch.audio)
            padding_mask = self.model.padding_mask(power)
            targets = self._targets(batch, power, padding_mask)
            frames.append(targets[:, ::2][padding_mask[:, ::2, 0] > 0])  # neighbours are much alike
        centroids = kmeans(torch.cat(frames), self.settings.count, KMEANS_ROUNDS)
        self.centroids.copy_(F.normalize(centroids, dim=1))

    @torch.no_grad()
    def _targets(self, batch: Inputs, power: Tensor, padding_mask: Tensor) -> Tensor:
        """The teacher's frames, standardised within each window to remove the speaker, at unit length."""
        frames = self.teacher.targets(batch, power, self.model.hop)
        with torch.autocast(frames.device.type, enabled=False):
            return F.normalize(standardise(frames.float(), padding_mask), dim=2)

    def forward(self, batch: Inputs) -> Totals:
        student = self.model
        settings = self.settings
        power = student.spectrogram(batch.audio)
        padding_mask = student.padding_mask(power)
        windows, positions, _ = padding_mask.shape
        time_mask = draw_time_mask(windows, positions, settings.mask, power.device)
        weights = (padding_mask * torch.where(time_mask, 1, settings.unmasked_weight)).flatten()

        cosines = self._targets(batch, power, padding_mask).flatten(0, 1) @ self.centroids.T
        targets = sinkhorn_knopp(cosines.float() / settings.temperature, padding_mask.flatten(), weights)
        hidden = student.hidden(batch.heard, power if batch.augmented is None else None, time_mask)
        log_posteriors = student.predict(hidden).flatten(0, 1).log_softmax(1, dtype=torch.float32)

        count = weights.sum()
        totals = {
            "loss": total(-(log_posteriors * targets).sum(), count),
            "loss.chance": total(count * math.log(settings.count), count),
        }
        if not self.training:
            is_correct = log_posteriors.argmax(1) == targets.argmax(1)
            totals["accuracy"] = total((is_correct * weights).sum(), count)
            totals["accuracy.chance"] = total(count / settings.count, count)
        return totals


def sinkhorn_knopp(scores: Tensor, padding_mask: Tensor, weights: Tensor) -> Tensor:
    """Soft assignments that use all clusters about equally (Caron et al. 2020). A row sums to its weight."""
    with torch.autocast(scores.device.type, enabled=False):
        assignments = scores.softmax(1)
        row_scales = padding_mask
        for _ in range(SINKHORN_ROUNDS):
            usage = gather((row_scales @ assignments)[None]).sum(0)
            column_scales = 1 / (usage + 1e-12)
            row_scales = padding_mask / (assignments @ column_scales)
        return assignments.mul_(column_scales).mul_((row_scales * weights)[:, None])
