"""Convolutions over `[batch, time, channels]`."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpc_speech.model.layers.products import linear
from cpc_speech.model.layers.winograd import ReluConv

FEW_MULTIPLICATIONS = 400_000_000


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor, stride: int = 1, padding: int = 0, dilation: int = 1
) -> Tensor:
    """`weight` is `[outputs, kernel, inputs]`."""
    # A convolution is planned anew for each length, which for one short input costs more than it saves.
    if len(x) == 1 and x.shape[1] // stride * weight.numel() < FEW_MULTIPLICATIONS:
        x = F.pad(x, (0, 0, padding, padding))
        span = (weight.shape[1] - 1) * dilation
        taps = [x[:, at : at - span or None : stride] for at in range(0, span + 1, dilation)]
        return linear(torch.cat(taps, 2), weight.flatten(1), bias)
    # As an image, so that the channels can stay last.
    image = x[:, None].permute(0, 3, 1, 2)
    kernel = weight[:, None].permute(0, 3, 1, 2)
    output = F.conv2d(image, kernel, bias, (1, stride), (0, padding), (1, dilation))
    return output.permute(0, 2, 3, 1).squeeze(1)


class StridedConv(nn.Module):
    """A convolution whose kernel is twice its stride, padded to give one output per stride.

    `weight` is `[outputs, kernel, inputs]`. All but the first take the ReLU of their input.
    """

    def __init__(self, inputs: int, outputs: int, stride: int, first: bool) -> None:
        super().__init__()
        self.stride = stride
        self.first = first
        bound = (2 * stride * inputs) ** -0.5  # as in nn.Conv1d
        self.weight = nn.Parameter(torch.empty(outputs, 2 * stride, inputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        if not self.first and x.is_cpu and (self.training or x.dtype != torch.float32):
            return ReluConv.apply(x, self.weight, self.bias)
        padding = (self.stride + 1) // 2
        y = convolve(x if self.first else x.relu(), self.weight, self.bias, self.stride, padding)
        return y[:, :-1] if self.stride == 1 else y
