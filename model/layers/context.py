"""Context networks, the paper's g_ar: causal maps of `[batch, positions, width]`.

Each takes the state that it returned for the positions before, or None at the start of the audio,
and keeps none itself.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..settings import HEADS, ModelSettings
from .blocks import Block, normalise
from .gru import Recurrence

State = Any


def has_native_bf16() -> bool:
    """Whether this CPU multiplies bfloat16 in hardware, and PyTorch may use that."""
    return (
        bool(torch.cpu.get_capabilities().get("avx512_bf16"))
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
    )


class Recurrent(nn.Module):
    kind: type[nn.LSTM | nn.GRU]

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.dim = settings.context_dim
        self.rnn = self.kind(settings.width, self.dim, settings.context_layers, batch_first=True)

    def forward(self, z: Tensor, state: State) -> tuple[Tensor, State]:
        # Even under bf16, autocast would run cuDNN in fp16, where unscaled gradients underflow.
        if z.is_cuda and torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") == torch.half:
            return self.rnn(z, state)
        with torch.autocast(z.device.type, enabled=False):
            return self.rnn(z.float(), state)


class LSTM(Recurrent):
    kind = nn.LSTM

    def forward(self, z: Tensor, state: State) -> tuple[Tensor, State]:
        if z.is_cpu and z.dtype == torch.bfloat16 and has_native_bf16():
            return self.rnn(z, state)
        return super().forward(z, state)


class GRU(Recurrent):
    kind = nn.GRU

    def forward(self, z: Tensor, state: State) -> tuple[Tensor, State]:
        if not (z.is_cpu and self.training and state is None):
            return super().forward(z, state)
        x, last = z.transpose(0, 1), []
        for input_weight, weight, input_bias, bias in self.rnn.all_weights:
            inputs = F.linear(x, input_weight, input_bias).float()
            x = Recurrence.apply(inputs, weight, bias)
            last.append(x[-1])
        return x.transpose(0, 1), torch.stack(last)


class Average(nn.Module):
    """A projection's mean over the last `span` positions: what changes slowly, such as the voice."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.dim, self.span = settings.context_dim, settings.span
        self.reduce = nn.Linear(settings.width, self.dim)

    def forward(self, z: Tensor, state: State) -> tuple[Tensor, State]:
        joined = self.reduce(z) if state is None else torch.cat([state, self.reduce(z)], 1)
        positions = joined.shape[1]
        by_channel = joined.transpose(1, 2).contiguous()  # cumsum is fastest along the last axis
        sums = by_channel.cumsum(2, dtype=torch.float32)
        counts = torch.arange(1, positions + 1, device=z.device).clamp(max=self.span)
        means = (sums - F.pad(sums, (self.span, 0))[..., :positions]) / counts
        return means[..., positions - z.shape[1] :].transpose(1, 2), joined[:, -self.span :]


class Convolution(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.dim = settings.context_dim
        self.input = nn.Linear(settings.width, self.dim)
        self.blocks = nn.ModuleList(Block(self.dim, number) for number in range(settings.context_layers))

    def forward(self, z: Tensor, state: State) -> tuple[Tensor, State]:
        x, states = self.input(z), []
        for number, block in enumerate(self.blocks):
            assert isinstance(block, Block)
            normed, reach = normalise(x), 2 * block.dilation
            padded = torch.cat([state[number], normed], 1) if state else F.pad(normed, (0, 0, reach, 0))
            x = x + block(padded)
            states.append(padded[:, -reach:])
        return normalise(x), states


class SpanAttentionLayer(nn.Module):
    """Attends to the last `span` positions, in blocks so that cost is linear in time.

    Position enters as a penalty on distance, with one slope per head (ALiBi; Press et al. 2022).
    """

    penalty: Tensor

    def __init__(self, dim: int, span: int) -> None:
        super().__init__()
        self.span = span
        self.norm, self.query, self.key_value = (
            nn.LayerNorm(dim),
            nn.Linear(dim, dim),
            nn.Linear(dim, 2 * dim),
        )
        self.output = nn.Linear(dim, dim)
        self.feedforward = nn.Sequential(
            nn.LayerNorm(dim), nn.Linear(dim, 2 * dim), nn.ReLU(), nn.Linear(2 * dim, dim)
        )
        distance = torch.arange(span, 2 * span)[:, None] - torch.arange(2 * span)
        slopes = 0.5 ** torch.arange(1, HEADS + 1)[:, None, None]
        penalty = (-slopes * distance).masked_fill((distance < 0) | (distance >= span), -torch.inf)
        self.register_buffer("penalty", penalty, persistent=False)

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        batch, positions, dim = x.shape
        padding = (self.span - positions % self.span) % self.span

        def blocks(y: Tensor) -> Tensor:
            return F.pad(y, (0, 0, 0, padding)).reshape(y.shape[0], -1, self.span, y.shape[2])

        def with_block_before(y: Tensor) -> Tensor:
            return torch.cat([y[:, :-1], y[:, 1:]], 2)

        def heads(y: Tensor) -> Tensor:
            return y.reshape(-1, y.shape[2], HEADS, dim // HEADS).transpose(1, 2)

        normed = self.norm(x)
        key_value = self.key_value(normed)
        # Before the audio's start stands a block of positions that are marked as unknown.
        past, known = state or (key_value.new_zeros(batch, self.span, 2 * dim), x.new_zeros(self.span))
        key_value, known = torch.cat([past, key_value], 1), torch.cat([known, torch.ones_like(x[0, :, 0])])
        key, value = with_block_before(blocks(key_value)).chunk(2, dim=3)
        absent = with_block_before(blocks(1 - known[None, :, None])).expand(batch, -1, -1, -1)
        mask = self.penalty.masked_fill(absent.reshape(-1, 1, 1, 2 * self.span) > 0, -torch.inf)
        query = heads(blocks(self.query(normed)))
        attended = F.scaled_dot_product_attention(query, heads(key), heads(value), mask.to(query.dtype))
        x = x + self.output(attended.transpose(1, 2).reshape(batch, -1, dim)[:, :positions])
        return x + self.feedforward(x), (key_value[:, -self.span :], known[-self.span :])


class Transformer(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.dim = settings.context_dim
        self.input, self.norm = nn.Linear(settings.width, self.dim), nn.LayerNorm(self.dim)
        self.layers = nn.ModuleList(
            SpanAttentionLayer(self.dim, settings.span) for _ in range(settings.context_layers)
        )

    def forward(self, z: Tensor, state: State) -> tuple[Tensor, State]:
        x, states = self.input(z), list(state or [None] * len(self.layers))
        for index, layer in enumerate(self.layers):
            x, states[index] = layer(x, states[index])
        return self.norm(x), states


CONTEXTS = {
    "lstm": LSTM,
    "gru": GRU,
    "transformer": Transformer,
    "convolution": Convolution,
    "average": Average,
}
