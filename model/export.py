"""The network as an ONNX graph: `audio [batch, samples]` in, `features [batch, frames, dim]` out."""

import copy
import io
import warnings

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .cpc import CPC
from .layers.spectrum import Power
from .settings import FRAME, MEL_REACH, MEL_WINDOW, SAMPLE_RATE, Layer


class RealPower(nn.Module):
    """ONNX has no complex numbers, so the Fourier transform becomes a convolution."""

    def __init__(self) -> None:
        super().__init__()
        basis = torch.fft.rfft(torch.diag(Power().window.double()))
        self.basis = torch.cat([basis.real, basis.imag], 1).T[:, None].float()

    def forward(self, audio: Tensor) -> Tensor:
        squares = (
            F.conv1d(audio[:, None], self.basis, stride=FRAME, padding=MEL_REACH).square().transpose(1, 2)
        )
        bins = MEL_WINDOW // 2 + 1
        return squares[..., :bins] + squares[..., bins:]


class _OneLayer(nn.Module):
    def __init__(self, model: CPC, layer: Layer) -> None:
        super().__init__()
        self.model, self.layer = model, layer

    def forward(self, audio: Tensor) -> Tensor:
        return self.model(audio, self.layer)


def to_onnx(model: CPC, layer: Layer = None) -> bytes:
    model = copy.deepcopy(model).cpu()
    layer = model.layer_named(layer)
    for module in [each for each in model.modules() if isinstance(getattr(each, "power", None), Power)]:
        module.power = RealPower()
    graph = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        # The tracing exporter keeps recurrent layers whole, and so their length free.
        torch.onnx.export(
            _OneLayer(model, layer).eval(),
            (torch.zeros(2, SAMPLE_RATE),),
            graph,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=17,
            input_names=["audio"],
            output_names=["features"],
            dynamic_axes={"audio": {0: "batch", 1: "samples"}, "features": {0: "batch", 1: "frames"}},
        )
    return graph.getvalue()
