"""Another model's features as the frozen input of a fine-tuned head."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cpc_speech.model.errors import InputError
from cpc_speech.model.networks.base import Network
from cpc_speech.model.networks.settings import FrozenSourceSettings
from cpc_speech.model.settings import FRAME, Layer

STRIDE = 2


def on_axes(frames: Tensor, mean: Tensor, axes: Tensor) -> Tensor:
    """Frames on their principal axes, at unit length."""
    return F.normalize((frames - mean) @ axes, dim=-1)


class FrozenSource(Network):
    """It holds the source's name and principal axes, but not its weights. Whoever loads it attaches those."""

    part = "source"
    settings_type = FrozenSourceSettings
    settings: FrozenSourceSettings
    layers = ("source",)
    hop = STRIDE * FRAME
    reach = (0, 0)
    mean: Tensor
    axes: Tensor

    def __init__(self, settings: FrozenSourceSettings) -> None:
        super().__init__(settings)
        self.hidden_dim = settings.axes
        self.register_buffer("mean", torch.zeros(settings.source_dim))
        self.register_buffer("axes", torch.zeros(settings.source_dim, settings.axes))
        self.source: Callable[[np.ndarray], np.ndarray] | None = None  # audio to 100 frames a second

    def hidden(self, audio: Tensor, power: Tensor | None = None) -> Tensor:
        if not self.source:
            raise self._refusal()
        frames = np.stack([self.source(row)[STRIDE // 2 :: STRIDE] for row in audio.numpy(force=True)])
        return on_axes(torch.from_numpy(frames).to(self.device), self.mean, self.axes)

    def frames(self, audio: Tensor, layer: str) -> Tensor:
        raise self._refusal()

    def dim(self, layer: Layer = None) -> int:
        raise self._refusal()

    def _refusal(self) -> InputError:
        name = self.settings.checkpoint
        return InputError(f"this model is only a head on {name}: use it with predict, or use {name} itself")
