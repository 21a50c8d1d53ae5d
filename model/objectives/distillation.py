"""Distillation: from perturbed audio, the student learns to give a teacher's frames."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpc_speech.model.layers.blocks import layer_norm
from cpc_speech.model.layers.masks import padding_mask_of
from cpc_speech.model.networks.student import Student
from cpc_speech.model.objectives.base import Inputs, Objective, Totals, total
from cpc_speech.model.objectives.settings import DistilSettings
from cpc_speech.model.objectives.teacher import Teacher

LEAST_DEVIATION = 1e-3  # of frames of unit length: an axis with less holds only rounding noise


class Distillation(Objective):
    """The loss is one minus the cosine, so an unrelated prediction scores 1.

    The teacher's frames come on their principal axes, so scaling each axis whitens them.
    """

    model: Student
    deviations: Tensor

    def __init__(self, model: Student, settings: DistilSettings, teacher: Teacher) -> None:
        super().__init__(model, settings)
        self.teacher = teacher
        self.register_buffer("deviations", torch.ones(teacher.dim))
        if model.structure() != {"kind": "teacher", "outputs": teacher.dim}:
            model.add_head("teacher", teacher.dim)

    def output_layers(self) -> list[nn.Module]:
        assert self.model.head
        return [self.model.head]

    @torch.no_grad()
    def measure_deviations(self, batches: Iterable[Inputs]) -> None:
        frames = torch.cat([self._frames(batch)[self._is_audio(batch)] for batch in batches])
        variances = frames.square().sum(0) / max(1, len(frames))
        self.deviations.copy_(variances.sqrt().clamp(min=LEAST_DEVIATION))

    @torch.no_grad()
    def fit_head(self, batches: list[Inputs]) -> None:
        """By ridge regression, so that a trained student's first steps do not follow a wrong head."""
        head = self.model.head
        assert head
        hidden = torch.cat([self.model.hidden(batch.audio)[self._is_audio(batch)] for batch in batches])
        targets = torch.cat([self._targets(batch)[self._is_audio(batch)] for batch in batches])
        inputs = F.pad(layer_norm(hidden), (0, 1), value=1).double()  # the ones give the bias
        ridge = torch.eye(inputs.shape[1], device=inputs.device)
        solution = torch.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ targets.double())
        if solution.any():
            solution *= head.weight.norm() / solution.norm()  # the size that the learning rate suits
            head.weight.copy_(solution[:-1].T)
            head.bias.copy_(solution[-1])

    def _frames(self, batch: Inputs) -> Tensor:
        return self.teacher.targets(batch, None, self.model.hop).float()

    def _targets(self, batch: Inputs) -> Tensor:
        return F.normalize(self._frames(batch) / self.deviations**self.settings.whitening, dim=2)

    def _is_audio(self, batch: Inputs) -> Tensor:
        hop = self.model.hop
        return padding_mask_of(batch.lengths // hop, batch.audio.shape[1] // hop)[..., 0]

    def forward(self, batch: Inputs) -> Totals:
        predictions = self.model.predict(self.model.hidden(batch.heard)).float()
        cosines = (predictions * self._targets(batch)).sum(2) / predictions.norm(dim=2).clamp(min=1e-6)
        is_audio = self._is_audio(batch)
        count = is_audio.sum()
        return {
            "loss": total(((1 - cosines) * is_audio).sum(), count),
            "loss.chance": total(count, count),
        }
