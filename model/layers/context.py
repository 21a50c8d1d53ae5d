"""Context networks, the paper's g_ar: causal maps of `[batch, positions, width]`.

Each takes the state that it returned for the positions before, or None at the start of the audio,
and keeps none itself.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpc_speech.model.layers.attention import SpanAttentionLayer
from cpc_speech.model.layers.blocks import Block, layer_norm
from cpc_speech.model.layers.products import Linear
from cpc_speech.model.networks.settings import CPCSettings

State = Any


def has_native_bf16() -> bool:
    """Whether this CPU multiplies bfloat16 in hardware, and PyTorch may use that."""
    return (
        bool(torch.cpu.get_capabilities().get("avx512_bf16"))
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
    )


class Recurrent(nn.Module):
    kind: type[nn.LSTM | nn.GRU]

    def __init__(self, settings: CPCSettings) -> None:
        super().__init__()
        self.dim = settings.context_dim
        self.rnn = self.kind(settings.width, self.dim, settings.context_layers, batch_first=True)

    def forward(self, z: Tensor, state: State) -> tuple[Tensor, State]:
        if not z.is_cpu:  # cuDNN refuses a backward pass in evaluation mode, which changes nothing else here
            self.rnn.train(torch.is_grad_enabled())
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


class Average(nn.Module):
    """A projection's mean over the last `span` positions: what changes slowly, such as the speaker."""

    def __init__(self, settings: CPCSettings) -> None:
        super().__init__()
        self.dim = settings.context_dim
        self.span = settings.span
        self.reduce = Linear(settings.width, self.dim)

    def forward(self, z: Tensor, state: State) -> tuple[Tensor, State]:
        joined = self.reduce(z) if state is None else torch.cat([state, self.reduce(z)], 1)
        positions = joined.shape[1]
        by_channel = joined.transpose(1, 2).contiguous()  # cumsum is fastest along the last axis
        sums = by_channel.cumsum(2, dtype=torch.float32)
        counts = torch.arange(1, positions + 1, device=z.device).clamp(max=self.span)
        means = (sums - F.pad(sums, (self.span, 0))[..., :positions]) / counts
        return means[..., positions - z.shape[1] :].transpose(1, 2), joined[:, -self.span :]


class Convolution(nn.Module):
    def __init__(self, settings: CPCSettings) -> None:
        super().__init__()
        self.dim = settings.context_dim
        self.input = Linear(settings.width, self.dim)
        self.blocks = nn.ModuleList(Block(self.dim, number) for number in range(settings.context_layers))

    def forward(self, z: Tensor, state: State) -> tuple[Tensor, State]:
        x = self.input(z)
        states = []
        for number, block in enumerate(self.blocks):
            assert isinstance(block, Block)
            normed = layer_norm(x)
            reach = 2 * block.dilation
            padded = torch.cat([state[number], normed], 1) if state else F.pad(normed, (0, 0, reach, 0))
            x = x + block(padded)
            states.append(padded[:, -reach:])
        return layer_norm(x), states


class Transformer(nn.Module):
    def __init__(self, settings: CPCSettings) -> None:
        super().__init__()
        self.dim = settings.context_dim
        self.input = Linear(settings.width, self.dim)
        self.norm = nn.LayerNorm(self.dim)
        self.layers = nn.ModuleList(
            SpanAttentionLayer(self.dim, settings.span) for _ in range(settings.context_layers)
        )

    def forward(self, z: Tensor, state: State) -> tuple[Tensor, State]:
        x = self.input(z)
        states = list(state or [None] * len(self.layers))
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
