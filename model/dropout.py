"""Dropout. On a CPU, drawing a mask costs more than the matrix products around it."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

SHIFTS = 1 << 20


@lru_cache(maxsize=8)
def _long_mask(size: int, rate: float, dtype: torch.dtype) -> Tensor:
    kept = np.random.default_rng(size).random(size, np.float32) >= rate
    return torch.from_numpy(kept).to(dtype).div_(1 - rate)


def dropout(x: Tensor, rate: float, inplace: bool = False) -> Tensor:
    """A CPU's mask is a random slice of one long mask, so its elements are still independent."""
    if not rate or not x.is_cpu:
        return F.dropout(x, rate)
    start = int(torch.randint(SHIFTS, ()))
    mask = _long_mask((x.numel() // SHIFTS + 2) * SHIFTS, rate, x.dtype)[start : start + x.numel()].view(
        x.shape
    )
    return x.mul_(mask) if inplace else x * mask
