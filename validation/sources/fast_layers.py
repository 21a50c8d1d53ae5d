"""Another library's layers, exchanged for ones that give the same results sooner on a CPU.

Convolutions are fastest with their channels last. PyTorch has that layout only for images, so each
signal is treated as an image of one row.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpc_speech.model.layers.products import Linear


def _as_image(x: Tensor) -> Tensor:
    return x[:, :, None].contiguous(memory_format=torch.channels_last)


class ImageConv(nn.Module):
    weight: Tensor

    def __init__(self, conv: nn.Conv1d) -> None:
        super().__init__()
        self.register_buffer("weight", conv.weight.detach()[:, :, None].to(memory_format=torch.channels_last))
        self.bias = conv.bias
        self.stride = (1, conv.stride[0])
        self.padding = (0, int(conv.padding[0]))
        self.dilation = (1, conv.dilation[0])

    def forward(self, x: Tensor) -> Tensor:
        image = _as_image(x)
        return F.conv2d(image, self.weight, self.bias, self.stride, self.padding, self.dilation)[:, :, 0]


class ImageGroupNorm(nn.Module):
    def __init__(self, norm: nn.GroupNorm) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(_as_image(x))[:, :, 0]


def speed_up_for_cpu(model: nn.Module) -> None:
    """In place, for inference."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            # oneDNN can hang on a grouped convolution of this layout in bf16.
            if type(child) is nn.Conv1d and child.groups == 1:
                setattr(parent, name, ImageConv(child))
            elif type(child) is nn.GroupNorm:
                setattr(parent, name, ImageGroupNorm(child))
            elif type(child) is nn.Linear:
                child.__class__ = Linear
