"""Dropout. On a CPU, drawing a mask costs more than the matrix products around it."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

ROOM = 1 << 20  # for a slice to move in


@lru_cache(maxsize=8)
def _long_mask(size: int, rate: float, kept: float, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(np.random.default_rng(size).random(size, np.float32) >= rate).to(dtype) * kept


def _mask(x: Tensor, rate: float, kept: float) -> Tensor:
    """Each `x[i]` gets its own random slice of one long mask, so its elements are still independent."""
    mask = _long_mask(((x[0].numel() + len(x)) // ROOM + 3) * ROOM, rate, kept, x.dtype)
    start, shift = torch.randint(ROOM, (2,)).tolist()
    return mask.as_strided((len(x), x[0].numel()), (shift // len(x) + 1, 1), start).view(x.shape)


def dropout(x: Tensor, rate: float) -> Tensor:
    return x * _mask(x, rate, 1 / (1 - rate)) if rate and x.is_cpu else F.dropout(x, rate)


class DroppedReluProduct(torch.autograd.Function):
    """`dropout(relu(x)) @ weight`, batched, with no second tensor of `x`'s size. It overwrites `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, rate: float) -> Tensor:
        if rate:
            x.mul_(_mask(x, rate, 1) if x.is_cpu else torch.empty_like(x).bernoulli_(1 - rate))
        hidden, weight, ctx.kept = x.relu_(), weight.to(x.dtype), 1 - rate
        ctx.save_for_backward(hidden, weight)
        return torch.bmm(hidden, weight).div_(ctx.kept)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        hidden, weight = ctx.saved_tensors
        gradient = gradient / ctx.kept
        d_x = gradient @ weight.mT
        # No gradient passes the ReLU where the mask left a zero, so the mask is not needed again.
        torch.ops.aten.threshold_backward(d_x, hidden, 0, grad_input=d_x)
        return d_x, hidden.mT @ gradient, None
