"""Float32 matrix products at the processor's rate.

PyTorch gives them to MKL, which leaves AVX-512 unused on AMD's processors. There, oneDNN is twice as fast.
"""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

LEAST_MULTIPLICATIONS = 10_000_000  # below this, planning and copying cost more than is gained
LEAST_WIDTH = 32


@cache
def mkl_is_slow() -> bool:
    is_amd = "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))
    return (
        is_amd
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.backends.mkldnn.is_available()
    )


def prefers_onednn(x: Tensor, outputs: int) -> bool:
    """For a product of `x`, `[..., inputs]`, with a matrix."""
    if torch.jit.is_tracing() or not x.is_cpu or x.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return False
    is_large = x.numel() * outputs >= LEAST_MULTIPLICATIONS and min(x.shape[-1], outputs) >= LEAST_WIDTH
    return is_large and mkl_is_slow()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `F.linear`."""
    if not prefers_onednn(x, len(weight)):
        return F.linear(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1]).to_mkldnn()
    return F.linear(rows, weight.contiguous(), bias).to_dense().view(*x.shape[:-1], -1)


def transposed_product(a: Tensor, b: Tensor) -> Tensor:
    """`a.T @ b`, as a weight's gradient is. It has no gradient itself."""
    if not prefers_onednn(b, a.shape[1]):
        return a.T @ b
    like_weight = a.new_empty(a.shape[1], b.shape[1])
    return torch.mkldnn_linear_backward_weights(a.to_mkldnn(), b.to_mkldnn(), like_weight, False)[0]


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
