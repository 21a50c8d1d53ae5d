"""Partial whitening, so that a few strong directions do not decide every distance between frames."""

import torch
from torch import Tensor, nn

from cpc_speech.model.layers.products import linear

LEAST_VARIANCE = 1e-3  # of frames whose mean square is 1: weaker directions are not raised any further


class Whitening(nn.Module):
    """ZCA: each principal axis is divided by its standard deviation to `power`. Unfitted, it does nothing."""

    mean: Tensor
    matrix: Tensor

    def __init__(self, dim: int, power: float) -> None:
        super().__init__()
        self.power = power
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("matrix", torch.eye(dim))

    def fit(self, frames: Tensor) -> None:
        if not len(frames) or not frames.isfinite().all():  # silence, or a run that has diverged
            return
        frames = frames.cpu().double()
        variances, axes = torch.linalg.eigh(torch.atleast_2d(frames.T.cov(correction=0)))
        gains = variances.clamp(min=LEAST_VARIANCE) ** (-self.power / 2)
        self.mean.copy_(frames.mean(0))
        self.matrix.copy_(axes * gains @ axes.T)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x - self.mean, self.matrix).float()
