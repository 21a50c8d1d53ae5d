"""Self-attention in which position enters as a penalty on distance (ALiBi; Press et al. 2022)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpc_speech.model.layers.products import Linear
from cpc_speech.model.settings import HEADS

LARGEST_PENALTY = 30  # attention weights too small for a normal number slow a CPU down
IGNORED = 1e4  # the penalty of a key that must not be seen

State = tuple[Tensor, Tensor] | None


def alibi_penalty(slopes: Tensor, distance: Tensor) -> Tensor:
    """`[heads, queries, keys]`, from one slope per head."""
    return (slopes[:, None, None] * distance.abs()).clamp(max=LARGEST_PENALTY)


def attend(query: Tensor, key: Tensor, value: Tensor, penalty: Tensor, key_mask: Tensor) -> Tensor:
    """Over `[batch, time, heads * width]`. `key_mask`, `[batch, keys, 1]`, weighs each key from 0 to 1."""

    def by_head(x: Tensor) -> Tensor:
        heads = int(penalty.shape[0])
        return x.reshape(x.shape[0], x.shape[1], heads, int(x.shape[2]) // heads).transpose(1, 2)

    query, key, value = by_head(query), by_head(key), by_head(value)
    log_weights = key_mask.float().log().clamp(min=-IGNORED)
    bias = log_weights.transpose(1, 2)[:, None].to(query.dtype) - penalty.to(query.dtype)
    # On a CPU, this is faster than the fused kernel.
    scores = query * int(query.shape[3]) ** -0.5 @ key.transpose(2, 3) + bias
    return (scores.softmax(3) @ value).transpose(1, 2).flatten(2)


class UtteranceAttention(nn.Module):
    """Over the whole utterance, with one head that looks near and one that looks far."""

    HEAD_WIDTH = 64
    SLOPES = (0.15, 0.02)
    slopes: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        inner = len(self.SLOPES) * self.HEAD_WIDTH
        self.qkv = Linear(width, 3 * inner, bias=False)
        self.output = Linear(inner, width, bias=False)
        self.register_buffer("slopes", torch.tensor(self.SLOPES), persistent=False)

    def forward(self, x: Tensor, key_mask: Tensor) -> Tensor:
        query, key, value = self.qkv(x).split(self.output.in_features, 2)
        times = torch.arange(x.shape[1], device=x.device)
        penalty = alibi_penalty(self.slopes, times[:, None] - times)
        return self.output(attend(query, key, value, penalty, key_mask))


class SpanAttentionLayer(nn.Module):
    """A causal transformer layer over the last `span` positions. It works in blocks, so cost is linear."""

    penalty: Tensor

    def __init__(self, dim: int, span: int) -> None:
        super().__init__()
        self.span = span
        self.norm = nn.LayerNorm(dim)
        self.query = Linear(dim, dim)
        self.key_value = Linear(dim, 2 * dim)
        self.output = Linear(dim, dim)
        self.feedforward = nn.Sequential(
            nn.LayerNorm(dim), Linear(dim, 2 * dim), nn.ReLU(), Linear(2 * dim, dim)
        )
        # A block's queries see its own keys and those of the block before.
        distance = torch.arange(span, 2 * span)[:, None] - torch.arange(2 * span)
        slopes = 0.5 ** torch.arange(1, HEADS + 1)
        out_of_span = (distance < 0) | (distance >= span)
        penalty = alibi_penalty(slopes, distance).masked_fill(out_of_span, IGNORED)
        self.register_buffer("penalty", penalty, persistent=False)

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        """The state is the last `span` keys and values, with their padding mask."""
        batch, positions, dim = x.shape
        padding = (self.span - positions % self.span) % self.span

        def blocks(y: Tensor) -> Tensor:
            return F.pad(y, (0, 0, 0, padding)).reshape(batch, -1, self.span, int(y.shape[2]))

        def with_block_before(y: Tensor) -> Tensor:
            parts = blocks(y)
            return torch.cat([parts[:, :-1], parts[:, 1:]], 2).flatten(0, 1)

        normed = self.norm(x)
        key_value = self.key_value(normed)
        if state is None:  # before the audio's start stands one block of padding
            state = key_value.new_zeros(batch, self.span, 2 * dim), x.new_zeros(batch, self.span, 1)
        key_value = torch.cat([state[0], key_value], 1)
        key_mask = torch.cat([state[1], torch.ones_like(x[..., :1])], 1)

        query = blocks(self.query(normed)).flatten(0, 1)
        key, value = with_block_before(key_value).split(self.query.out_features, 2)
        attended = attend(query, key, value, self.penalty, with_block_before(key_mask))
        x = x + self.output(attended.reshape(batch, -1, dim)[:, :positions])
        return x + self.feedforward(x), (key_value[:, -self.span :], key_mask[:, -self.span :])
