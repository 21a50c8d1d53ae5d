"""Your own encoder: gated linear units over stacked frames.

python main.py with network=examples/own_encoder.py:GatedCPC
python main.py extract with network=examples/own_encoder.py:GatedCPC checkpoint=1 out=features
"""

import math

from torch import Tensor, nn

from cpc_speech.api import CPC


class GatedEncoder(nn.Module):
    """Sees only its own frames, so it stays within `model.reach`, on which streaming relies."""

    def __init__(self, channels: int, stride: int, width: int) -> None:
        super().__init__()
        self.stride = stride
        self.layers = nn.Sequential(nn.Linear(stride * channels, 2 * width), nn.GLU(), nn.LayerNorm(width))

    def forward(self, frames: Tensor) -> Tensor:
        return self.layers(frames.unflatten(1, (-1, self.stride)).flatten(2))


class GatedCPC(CPC):
    def make_encoder(self, channels, settings) -> nn.Module:
        # The front end gives frames or, in the waveform recipes, samples: this many for each position.
        return GatedEncoder(channels, math.prod(settings.strides), settings.width)
