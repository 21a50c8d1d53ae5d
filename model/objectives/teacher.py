"""The seam between a student and whatever gives its targets."""

from typing import Any, Self

import torch
from torch import Tensor

from cpc_speech.model.objectives.base import Inputs


class Teacher:
    """Target frames at a stated rate. It is no module, so that no state or model file comes to hold it."""

    dim: int
    hop: int  # samples per frame

    def frames(self, batch: Inputs, power: Tensor | None) -> Tensor:
        """`[windows, samples // hop, dim]`. `power` is the student's spectrogram of the clean audio."""
        raise NotImplementedError

    @torch.no_grad()
    def targets(self, batch: Inputs, power: Tensor | None, hop: int) -> Tensor:
        """For each position of a student with that `hop`, the frame at its centre."""
        frames = self.frames(batch, power)
        if hop == self.hop:
            return frames
        centres = torch.arange(batch.audio.shape[1] // hop, device=frames.device) * hop + hop // 2
        return frames[:, (centres // self.hop).clamp(max=frames.shape[1] - 1)]

    def __deepcopy__(self, memo: Any) -> Self:
        """It never changes, so the averaged copy of an objective shares it."""
        return self
