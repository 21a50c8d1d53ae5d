"""ReLU and a strided convolution as plain matrix products, for CPUs whose own convolution is slow.

With `stride` frames folded into one row, a kernel of twice the stride has two taps:
y[r] = x[r] a + x[r + 1] b. Winograd's F(2, 2) gives two such rows from three products, not four:

    y[0] = x[1] (a + b) + (x[0] - x[1]) a
    y[1] = x[1] (a + b) + (x[2] - x[1]) b
"""

from typing import Any

import torch
from torch import Tensor

from cpc_speech.model.layers.products import linear, prefers_onednn, transposed_product


def _two_taps(
    x: Tensor, a: Tensor, b: Tensor, both: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """From an odd number of rows to one fewer. Also returns the two differences."""
    middle = x[1::2]
    before = x[:-1:2] - middle
    after = x[2::2] - middle
    y = x.new_empty(len(x) - 1, a.shape[1])
    if prefers_onednn(middle, a.shape[1]):  # which cannot add to an output
        shared = linear(middle, both.T, bias)
        torch.add(shared, linear(before, a.T), out=y[::2])
        torch.add(shared, linear(after, b.T), out=y[1::2])
        return y, before, after
    if bias is None:
        torch.mm(middle, both, out=y[::2])
    else:
        torch.addmm(bias, middle, both, out=y[::2])
    y[1::2] = y[::2]
    y[::2].addmm_(before, a)
    y[1::2].addmm_(after, b)
    return y, before, after


class ReluConv(torch.autograd.Function):
    """`[batch, time, inputs]` to `[batch, time // stride, outputs]`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        batch, time, inputs = x.shape
        stride = weight.shape[1] // 2
        positions = time // stride
        start = (stride + 1) // 2
        # The windows lie end to end with their padding, each an even number of rows.
        rows = positions + 2 - positions % 2
        folded = x.new_empty(batch * rows + 1, stride * inputs)
        padded = folded[:-1].view(batch, -1, inputs)
        padded[:, :start] = padded[:, start + time :] = folded[-1] = 0
        rectified = torch.clamp_min(x, 0, out=padded[:, start : start + time])

        a, b = weight.flatten(1).chunk(2, 1)
        taps = [tap.to(x.dtype) for tap in (a, b, a + b)]
        y, before, after = _two_taps(folded, taps[0].T, taps[1].T, taps[2].T, bias.to(x.dtype))
        ctx.save_for_backward(rectified, folded[1::2], before, after, *taps)
        ctx.start = start
        return y.view(batch, rows, -1)[:, :positions]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        rectified, middle, before, after, a, b, both = ctx.saved_tensors
        batch, time, inputs = rectified.shape
        _, positions, outputs = gradient.shape
        d_y = gradient.new_empty(2 * len(middle) + 1, outputs)
        by_window = d_y[1:].view(batch, -1, outputs)
        by_window[:, :positions] = gradient
        by_window[:, positions:] = d_y[0] = 0

        # The input's gradient is the same filter, run backwards.
        d_x = _two_taps(d_y, b, a, both, None)[0].view(batch, -1, inputs)[:, ctx.start : ctx.start + time]
        even, odd = d_y[1::2], d_y[2::2]
        pairs = even + odd
        d_taps = [transposed_product(even, before), transposed_product(odd, after)]
        d_weight = torch.stack(d_taps, 1).float().add_(transposed_product(pairs, middle)[:, None])
        d_x = torch.ops.aten.threshold_backward(d_x, rectified, 0)
        return d_x, d_weight.view(outputs, -1, inputs), pairs.sum(0).float()
