"""Residual blocks of dilated convolutions, over `[batch, positions, width]`."""

from collections.abc import Iterator

from torch import Tensor, nn
from torch.nn import functional as F

from cpc_speech.model.layers.attention import UtteranceAttention
from cpc_speech.model.layers.convolution import convolve
from cpc_speech.model.layers.dropout import dropout
from cpc_speech.model.layers.products import Linear

DILATIONS = (1, 2, 4)
FIRST_GAIN = 0.3  # a new block starts close to the identity


def layer_norm(x: Tensor) -> Tensor:
    """With no weights of its own."""
    return F.layer_norm(x, [int(x.shape[-1])])


class Block(nn.Module):
    def __init__(self, width: int, number: int) -> None:
        super().__init__()
        self.dilation = DILATIONS[number % len(DILATIONS)]
        self.taps = Linear(3 * width, width)
        self.output = Linear(width, width, bias=False)
        self.output.weight.data *= FIRST_GAIN

    def forward(self, x: Tensor, padding: int = 0) -> Tensor:
        """What to add to the input, which is given normalised and, once padded, `2 * dilation` longer."""
        weight = self.taps.weight.unflatten(1, (3, -1))
        return self.output(convolve(x, weight, self.taps.bias, 1, padding, self.dilation).relu_())


class Blocks(nn.Module):
    """They look both ways, and take padding for the silence past the audio's end."""

    def __init__(self, width: int, layers: int, dropout_rate: float = 0, attention: bool = False) -> None:
        super().__init__()
        self.dropout_rate = dropout_rate
        self.attention = UtteranceAttention(width) if attention else None
        if self.attention:
            self.attention.output.weight.data *= FIRST_GAIN
        self.blocks = nn.ModuleList(Block(width, number) for number in range(layers))

    def forward(self, x: Tensor, padding_mask: Tensor, key_mask: Tensor | None = None) -> Tensor:
        for state in self.states(x, padding_mask, key_mask):
            x = state
        return x

    def states(self, x: Tensor, padding_mask: Tensor, key_mask: Tensor | None = None) -> Iterator[Tensor]:
        """The input, and then each block's output. `key_mask` weighs the positions that attention reads."""
        yield x
        # At full width, since a CPU is slow to broadcast along the last axis in bf16.
        kept = padding_mask.to(x.dtype).expand_as(x).contiguous()
        for number, block in enumerate(self.blocks):
            if self.attention and number == len(self.blocks) // 2:
                x = x + self.attention(layer_norm(x), padding_mask if key_mask is None else key_mask)
            normed = layer_norm(x) * kept
            x = x + block(dropout(normed, self.dropout_rate, self.training), block.dilation)
            yield x
