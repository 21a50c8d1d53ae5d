"""The encoder: strided convolutions, then per-frame layers. Channels come last throughout."""

from torch import Tensor, nn

from cpc_speech.model.layers.convolution import StridedConv
from cpc_speech.model.layers.products import Linear
from cpc_speech.model.networks.settings import CPCSettings


class Encoder(nn.Module):
    """`[batch, time, channels]` to `[batch, positions, width]`: the paper's g_enc."""

    def __init__(self, inputs: int, settings: CPCSettings) -> None:
        super().__init__()
        width = settings.width
        self.layers = nn.ModuleList(
            StridedConv(width if index else inputs, width, stride, first=not index)
            for index, stride in enumerate(settings.strides)
        )
        self.layers.extend(Linear(width, width) for _ in range(settings.frame_layers))
        self.norms = nn.ModuleList(
            nn.LayerNorm(width) if settings.norm else nn.Identity() for _ in self.layers
        )

    def forward(self, x: Tensor) -> Tensor:
        for layer, norm in zip(self.layers, self.norms, strict=True):
            x = norm(layer(x.relu() if isinstance(layer, nn.Linear) else x))
        return x.relu()
