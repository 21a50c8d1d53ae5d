"""The student: a network that looks both ways and predicts clusters. Its output is the best for phones."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..settings import ModelSettings
from .blocks import Blocks, normalise, standardise
from .convolution import StridedConv
from .spectrum import CentredCepstra, Perturbation, audible


def real_positions(power: Tensor, stride: int) -> Tensor:
    return audible(power[:, ::stride])


class Student(nn.Module):
    is_trained: Tensor

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.settings, width = settings, settings.student_width
        self.cepstra = CentredCepstra(settings.student_cepstra)
        self.input = StridedConv(settings.student_cepstra, width, settings.stride, first=True)
        self.project = nn.Linear(width, width)
        self.blocks = Blocks(width, settings.student_layers, attention=settings.student_attention)
        self.head = nn.Linear(width, settings.clusters)
        self.register_buffer("is_trained", torch.zeros(()))
        self.dim = settings.clusters + width + settings.detail_cepstra

    def forward(
        self, power: Tensor, change: Perturbation | None = None, masked: Tensor | None = None
    ) -> Tensor:
        """The hidden state, `[batch, positions, width]`. It does not see the positions that are `masked`."""
        cepstra, stride = self.cepstra(power, change), self.settings.stride
        if masked is not None:
            cepstra = (cepstra.unflatten(1, (-1, stride)) * ~masked[..., None]).flatten(1, 2)
        return self._hidden(cepstra, real_positions(power, stride))

    def _hidden(self, cepstra: Tensor, real: Tensor) -> Tensor:
        return self.blocks(self.project(normalise(self.input(cepstra)).relu()), real)

    def phones(self, power: Tensor) -> Tensor:
        """Per frame: roots of the clusters' posteriors, the hidden state, and cepstra for the fine detail."""
        settings, cepstra = self.settings, self.cepstra(power)
        hidden = self._hidden(cepstra, real := real_positions(power, settings.stride))
        roots = (self.head(normalise(hidden)).float() / (2 * settings.posterior_temperature)).softmax(2)
        coarse = torch.cat(
            [F.normalize(roots, dim=2), settings.hidden_gain * _directions(hidden.float(), real)], 2
        )
        detail = settings.detail_gain * _directions(cepstra[..., : settings.detail_cepstra], audible(power))
        return torch.cat([_interpolate(coarse, settings.stride), detail], 2)


def _directions(x: Tensor, real: Tensor) -> Tensor:
    return F.normalize(standardise(x, real), dim=2)


def _interpolate(x: Tensor, factor: int) -> Tensor:
    """Linearly, from positions to frames. As an image, so that the channels can stay last."""
    image = F.interpolate(x[:, None].permute(0, 3, 1, 2), scale_factor=(1, factor), mode="bilinear")
    return image[:, :, 0].transpose(1, 2)
