"""Residual blocks of dilated convolutions, over `[batch, positions, width]`."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .convolution import convolve
from .dropout import dropout

DILATIONS = (1, 2, 4)
HEAD, SLOPES, LARGEST_PENALTY = 64, (0.15, 0.02), 30
MASK_SPAN = 4  # positions
FIRST_GAIN = 0.3  # a new block starts close to the identity


def normalise(x: Tensor) -> Tensor:
    return F.layer_norm(x, [int(x.shape[-1])])


def standardise(x: Tensor, real: Tensor) -> Tensor:
    """Each channel over the real positions of its window. `real` is `[batch, positions, 1]`."""
    weights = real / real.sum(1, keepdim=True).clamp(min=1)
    centred = x - weights.transpose(-1, -2) @ x
    return centred * (weights.transpose(-1, -2) @ centred.square() + 1e-5).rsqrt()


class Block(nn.Module):
    def __init__(self, width: int, number: int) -> None:
        super().__init__()
        self.dilation = DILATIONS[number % len(DILATIONS)]
        self.taps, self.output = nn.Linear(3 * width, width), nn.Linear(width, width, bias=False)
        self.output.weight.data *= FIRST_GAIN

    def forward(self, x: Tensor, padding: int = 0) -> Tensor:
        """What to add to the input, which is given normalised and, once padded, `2 * dilation` longer."""
        weight = self.taps.weight.unflatten(1, (3, -1))
        return self.output(convolve(x, weight, self.taps.bias, 1, padding, self.dilation).relu_())


class Attention(nn.Module):
    """Over the whole utterance. One head looks near and one far, by a penalty on distance (ALiBi)."""

    slopes: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.output = (
            nn.Linear(width, 3 * 2 * HEAD, bias=False),
            nn.Linear(2 * HEAD, width, bias=False),
        )
        self.output.weight.data *= FIRST_GAIN
        self.register_buffer("slopes", torch.tensor(SLOPES)[:, None, None], persistent=False)

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        batch, positions, _ = x.shape
        query, key, value = (
            self.qkv(normalise(x)).view(batch, positions, 3, 2, HEAD).permute(2, 0, 3, 1, 4).unbind()
        )
        times = torch.arange(positions, device=x.device)
        # Bounded, since weights too small for a normal number slow a CPU down.
        penalty = (self.slopes * (times[:, None] - times).abs()).clamp(max=LARGEST_PENALTY).to(query.dtype)
        bias = (real.transpose(-1, -2)[:, None].to(query.dtype) - 1) * 1e4 - penalty
        attended = (query * HEAD**-0.5 @ key.transpose(-1, -2) + bias).softmax(
            3
        ) @ value  # on a CPU, faster than the fused kernel
        return self.output(attended.transpose(1, 2).flatten(2))


def hidden_spans(batch: int, positions: int, share: float, device: torch.device) -> Tensor:
    """`[batch, positions, 1]`: true in random spans that cover about `share`."""
    starts = torch.rand(batch, 1, positions + MASK_SPAN - 1, device=device)
    return F.max_pool1d(starts, MASK_SPAN, 1).mT > (1 - share) ** (1 / MASK_SPAN)


class Blocks(nn.Module):
    """They look both ways, and take padding for the silence past the audio's end."""

    def __init__(self, width: int, layers: int, rate: float = 0, attention: bool = False) -> None:
        super().__init__()
        self.attention = Attention(width) if attention else None
        self.blocks, self.rate = nn.ModuleList(Block(width, number) for number in range(layers)), rate

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        for number, block in enumerate(self.blocks):
            assert isinstance(block, Block)
            if self.attention and number == len(self.blocks) // 2:
                x = x + self.attention(x, real)
            normed = dropout(normalise(x) * real.to(x.dtype), self.rate * self.training)
            x = x + block(normed, block.dilation)
        return x
