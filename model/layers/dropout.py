"""Dropout. On a CPU, PyTorch's own masks cost more than the matrix products around them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F


def _mask(x: Tensor, rate: float) -> Tensor:
    """Ones where an element is kept. Each 64-bit draw decides four of them."""
    draws = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-x.numel() // 4))
    kept = draws.view(np.uint16)[: x.numel()] >= min(round(rate * 2**16), 2**16 - 1)
    return torch.from_numpy(kept.view(np.uint8)).view(x.shape).to(x.dtype)


def dropout(x: Tensor, rate: float) -> Tensor:
    return x * _mask(x, rate).div_(1 - rate) if rate and x.is_cpu else F.dropout(x, rate)


class DroppedReluProduct(torch.autograd.Function):
    """`dropout(relu(x)) @ weight`, batched, with no second tensor of `x`'s size. It overwrites `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, rate: float) -> Tensor:
        if rate:
            x.mul_(_mask(x, rate) if x.is_cpu else torch.empty_like(x).bernoulli_(1 - rate))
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
