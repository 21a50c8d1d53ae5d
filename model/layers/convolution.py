"""The encoder's convolution, in the several forms that suit different devices and inputs."""

import torch
from torch import Tensor, nn
from torch.backends.cpu import get_cpu_capability
from torch.nn import functional as F

from .winograd import ReluConv


class StridedConv(nn.Module):
    """A convolution whose kernel is twice its stride, padded to give one output per stride.

    `weight` is `[outputs, kernel, inputs]`. All but the first take the ReLU of their input.
    """

    def __init__(self, inputs: int, outputs: int, stride: int, first: bool) -> None:
        super().__init__()
        self.stride, self.first = stride, first
        bound = (2 * stride * inputs) ** -0.5  # as in nn.Conv1d
        self.weight = nn.Parameter(torch.empty(outputs, 2 * stride, inputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        """Each case takes the form that is fastest for it."""
        half = x.dtype != torch.float32 or torch.is_autocast_enabled("cpu")
        if x.is_cpu and self.training and not half and get_cpu_capability() == "AVX512":
            return self._channels_first(x if self.first else x.relu())
        if self.first:
            return self._side_by_side(x)
        if x.is_cpu and (half or self.training):
            return ReluConv.apply(x, self.weight, self.bias)
        return self._channels_last(x.relu())

    def _channels_first(self, x: Tensor) -> Tensor:
        """oneDNN's backward pass is several times faster this way round."""
        # `contiguous` would leave a single channel's strides looking as if it came last.
        signal, weight = (y.mT.flatten().view(y.mT.shape) for y in (x, self.weight))
        y = F.conv1d(signal, weight, self.bias, self.stride, (self.stride + 1) // 2).mT
        return y[:, :-1] if self.stride == 1 else y

    def _channels_last(self, x: Tensor) -> Tensor:
        image, weight = x[:, None].permute(0, 3, 1, 2), self.weight[:, None].permute(0, 3, 1, 2)
        y = F.conv2d(image, weight, self.bias, (1, self.stride), (0, (self.stride + 1) // 2))
        return y.permute(0, 2, 3, 1).squeeze(1)

    def _side_by_side(self, x: Tensor) -> Tensor:
        """A narrow input is cheap to copy, so that one product does everything."""
        taps = self.taps(x)
        patches = torch.cat([*taps, torch.ones_like(taps[0][..., :1])], 2)
        return F.linear(patches, torch.cat([self.weight.flatten(1), self.bias[:, None]], 1))

    def taps(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """What each half of the kernel meets, `[batch, positions, stride * inputs]`."""
        padded = F.pad(x, (0, 0, (self.stride + 1) // 2, self.stride // 2))
        folded = padded.reshape(x.shape[0], -1, self.stride * x.shape[2])
        return folded[:, :-1], folded[:, 1:]
