"""Dropout. On a CPU, PyTorch's own masks cost more than the matrix products around them."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F


def _mask(x: Tensor, rate: float) -> Tensor:
    """Ones where an element is kept. Each takes one byte of a 64-bit draw."""
    bits = np.random.SFC64(int(torch.randint(2**62, ())))
    threshold = int(256 * rate + np.random.Generator(bits).random())  # rounded at random, so right on average
    draws = bits.random_raw(math.ceil(x.numel() / 8)).view(np.uint8)[: x.numel()]
    kept = draws >= min(threshold, 255)
    return torch.from_numpy(kept.view(np.uint8)).view(x.shape).to(x.dtype)


def dropout(x: Tensor, rate: float, training: bool = True) -> Tensor:
    if not rate or not training:
        return x
    return x * _mask(x, rate).div_(1 - rate) if x.is_cpu else F.dropout(x, rate)
