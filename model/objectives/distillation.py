"""Distillation: from perturbed audio, the student learns to give a teacher's frames."""

from torch import nn
from torch.nn import functional as F

from cpc_speech.model.layers.masks import padding_mask_of
from cpc_speech.model.networks.student import Student
from cpc_speech.model.objectives.base import Inputs, Objective, Totals, total
from cpc_speech.model.objectives.settings import DistilSettings
from cpc_speech.model.objectives.teacher import Teacher


class Distillation(Objective):
    """The loss is one minus the cosine, so an unrelated prediction scores 1."""

    model: Student

    def __init__(self, model: Student, settings: DistilSettings, teacher: Teacher) -> None:
        super().__init__(model, settings)
        self.teacher = teacher
        if model.structure() != {"kind": "teacher", "outputs": teacher.dim}:
            model.add_head("teacher", teacher.dim)

    def output_layers(self) -> list[nn.Module]:
        assert self.model.head
        return [self.model.head]

    def forward(self, batch: Inputs) -> Totals:
        targets = F.normalize(self.teacher.targets(batch, None, self.model.hop).float(), dim=2)
        predictions = self.model.predict(self.model.hidden(batch.heard)).float()
        cosines = (predictions * targets).sum(2) / predictions.norm(dim=2).clamp(min=1e-6)
        padding_mask = padding_mask_of(batch.lengths // self.model.hop, cosines.shape[1])[..., 0]
        count = padding_mask.sum()
        return {
            "loss": total(((1 - cosines) * padding_mask).sum(), count),
            "loss.chance": total(count, count),
        }
