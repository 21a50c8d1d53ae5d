"""The encoder: strided convolutions, then per-frame layers. Channels come last throughout."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .settings import ModelSettings
from .winograd import ReluConv

SHORT_CHUNK = 1024  # frames of a layer's input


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
        if self.first:  # its input is narrow, so laying each kernel's frames side by side is cheap
            folded = self._fold(x)
            patches = torch.cat([folded[:, :-1], folded[:, 1:], torch.ones_like(folded[:, 1:, :1])], 2)
            return F.linear(patches, torch.cat([self.weight.flatten(1), self.bias[:, None]], 1))
        if x.is_cpu and x.dtype != torch.float32:
            return ReluConv.apply(x, self.weight, self.bias)
        if _is_short_chunk(x):  # conv2d would take as long to lay out the weights as to apply them
            folded = self._fold(x).relu_().to_mkldnn()
            halves = F.linear(folded, self.weight.view(2 * len(self.bias), -1)).to_dense()
            return halves[:, :-1, ::2] + halves[:, 1:, 1::2] + self.bias
        image, weight = x.relu()[:, None].permute(0, 3, 1, 2), self.weight[:, None].permute(0, 3, 1, 2)
        y = F.conv2d(image, weight, self.bias, (1, self.stride), (0, (self.stride + 1) // 2))
        return y.permute(0, 2, 3, 1).squeeze(1)

    def _fold(self, x: Tensor) -> Tensor:
        """`[batch, steps + 1, stride * inputs]`: a step's kernel covers its own row and the next."""
        padded = F.pad(x, (0, 0, (self.stride + 1) // 2, self.stride // 2))
        return padded.reshape(x.shape[0], -1, self.stride * x.shape[2])


def _is_short_chunk(x: Tensor) -> bool:
    uses_onednn = x.is_cpu and torch.is_inference_mode_enabled() and torch.backends.mkldnn.is_available()
    return uses_onednn and len(x) * x.shape[1] <= SHORT_CHUNK


class Encoder(nn.Module):
    """`[batch, time, channels]` to `[batch, steps, width]`: the paper's g_enc. A ReLU follows each layer."""

    def __init__(self, inputs: int, settings: ModelSettings) -> None:
        super().__init__()
        width = settings.width
        self.layers = nn.ModuleList(
            StridedConv(width if index else inputs, width, stride, first=not index)
            for index, stride in enumerate(settings.strides)
        )
        self.layers.extend(nn.Linear(width, width) for _ in range(settings.frame_layers))
        self.norms = nn.ModuleList(
            nn.LayerNorm(width) if settings.norm else nn.Identity() for _ in self.layers
        )

    def forward(self, x: Tensor) -> Tensor:
        for layer, norm in zip(self.layers, self.norms, strict=True):
            x = norm(layer(x if isinstance(layer, StridedConv) else x.relu()))
        return x.relu()
