"""A GRU layer for training on a CPU, where PyTorch's own builds an autograd graph per frame."""

from typing import Any

import torch
from torch import Tensor


class Recurrence(torch.autograd.Function):
    """From the input's share of the gates, `[time, batch, 3 * width]`, to every hidden state."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        positions, batch, width = *inputs.shape[:2], weight.shape[1]
        hidden = inputs.new_zeros(positions + 1, batch, width)
        # Each position adds its recurrent share to these in place.
        mixed = bias.repeat(positions, batch, 1)
        mixed[..., : 2 * width] += inputs[..., : 2 * width]
        candidates = inputs[..., 2 * width :].clone()
        gates, (resets, updates, recalled) = mixed[..., : 2 * width], mixed.split(width, 2)
        transposed = weight.T.contiguous()
        for h, h_next, mix, gate, reset, update, recall, candidate in zip(
            hidden, hidden[1:], mixed, gates, resets, updates, recalled, candidates, strict=False
        ):
            mix.addmm_(h, transposed)
            gate.sigmoid_()
            candidate.addcmul_(reset, recall).tanh_()
            torch.lerp(candidate, h, update, out=h_next)
        ctx.save_for_backward(hidden, mixed, candidates, weight)
        return hidden[1:]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        hidden, mixed, candidates, weight = ctx.saved_tensors
        previous, (resets, updates, recalled) = hidden[:-1], mixed.chunk(3, 2)
        # How each gate's input moves with its position's output, for all positions at once.
        to_candidate = (1 - updates) * (1 - candidates.square())
        to_recalled = to_candidate * resets
        to_update = (previous - candidates) * updates * (1 - updates)
        d_mixed = torch.stack([to_recalled * recalled * (1 - resets), to_update, to_recalled], 2)

        d_hidden = gradient.clone(memory_format=torch.contiguous_format)
        d_h, d_h_wide, d_mix, d_mix_flat, update = (
            x.unbind() for x in (d_hidden, d_hidden[:, :, None], d_mixed, d_mixed.flatten(2), updates)
        )
        for t in reversed(range(len(d_h))):
            d_mix[t].mul_(d_h_wide[t])
            if t:
                d_h[t - 1].addcmul_(d_h[t], update[t]).addmm_(d_mix_flat[t], weight)

        d_inputs = torch.cat([d_mixed[:, :, :2].flatten(2), d_hidden * to_candidate], 2)
        d_rows = d_mixed.view(-1, len(weight))
        return d_inputs, d_rows.T @ previous.flatten(0, 1), d_rows.sum(0)
