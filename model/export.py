"""A model as an ONNX graph: `audio [batch, samples]` in, `features [batch, frames, dim]` out.

A fine-tuned model also gives `logits [batch, positions, outputs]`, with its symbols in the metadata.
"""

import copy
import io
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpc_speech.model.bundle import Model
from cpc_speech.model.features import pieces
from cpc_speech.model.features.extractor import Extractor
from cpc_speech.model.layers.spectrum import BINS, Fourier, Spectrogram
from cpc_speech.model.networks.base import Network
from cpc_speech.model.recogniser import Recogniser
from cpc_speech.model.settings import FRAME, MEL_REACH, SAMPLE_RATE, Layer, round_up

OPSET = 17

# `pieces.cut` in ONNX's own language. The traced network goes between `heard` and `frames`.
# The constants are nodes, since `add_prefix_graph` does not rename an initialiser within a loop.
IN_PIECES = """
in_pieces (float[batch, samples] audio) => (float[batch, length, width] output)
{{
    zero = Constant <value_ints = [0]> ()
    one = Constant <value_ints = [1]> ()
    always = Constant <value = bool {{1}}> ()
    endless = Constant <value_ints = [{endless}]> ()
    longest = Constant <value_ints = [{longest}]> ()
    margin = Constant <value_ints = [{margin}]> ()
    hop = Constant <value_ints = [{hop}]> ()
    frame = Constant <value_ints = [{frame}]> ()
    samples = Shape <start = 1> (audio)
    last_sample = Sub (samples, one)
    whole_pieces = Div (last_sample, longest)
    count = Add (whole_pieces, one)
    last_in_piece = Div (last_sample, count)
    whole_hops = Div (last_in_piece, hop)
    hops = Add (whole_hops, one)
    size = Mul (hops, hop)
    last_number = Div (last_sample, size)
    numbers = Add (last_number, one)
    trips = Squeeze (numbers)
    none = SequenceEmpty <dtype = 1> ()
    blocks = Loop (trips, always, none) <
        body = piece (int64 number, bool going, seq(float) earlier) => (bool still, seq(float) so_far)
        {{
            start = Mul (number, size)
            stop = Add (start, size)
            before = Sub (start, margin)
            first = Max (before, zero)
            after = Add (stop, margin)
            heard = Slice (audio, first, after, one)
            own_start = Sub (start, first)
            own_stop = Sub (stop, first)
            first_frame = Div (own_start, frame)
            stop_frame = Div (own_stop, frame)
            is_last = Equal (number, last_number)
            end_frame = Where (is_last, endless, stop_frame)
            own = Slice (frames, first_frame, end_frame, one)
            so_far = SequenceInsert (earlier, own)
            still = Identity (going)
        }}
    >
    output = ConcatFromSequence <axis = 1> (blocks)
}}
"""


class RealFourier(nn.Module):
    """ONNX has no complex numbers, so the Fourier transform becomes a convolution."""

    def __init__(self, original: Fourier) -> None:
        super().__init__()
        self.hop = original.hop
        basis = torch.fft.rfft(torch.diag(original.window.double()))
        self.basis = torch.cat([basis.real, basis.imag], 1).T[:, None].float()

    def forward(self, audio: Tensor) -> Tensor:
        parts = F.conv1d(audio[:, None], self.basis, stride=self.hop, padding=MEL_REACH)
        squares = parts.square().transpose(1, 2)
        return squares[..., :BINS] + squares[..., BINS:]


class _OneLayer(nn.Module):
    def __init__(self, network: Extractor, layer: str) -> None:
        super().__init__()
        self.network = network
        self.layer = layer

    def forward(self, audio: Tensor) -> Tensor:
        return self.network.in_one_pass(audio, self.layer)


def to_onnx(model: Model | Network, layer: Layer = None) -> bytes:
    import onnx

    whole = copy.deepcopy(model if isinstance(model, Model) else Model([model])).cpu()
    for module in list(whole.modules()):
        if isinstance(module, Spectrogram) and isinstance(module.fourier, Fourier):
            module.fourier = RealFourier(module.fourier)

    network, name = whole.find(layer)
    features = _trace(_OneLayer(network, name), "features_")
    graphs = {"features": features if network.streams else _in_pieces(features, network.hop, FRAME)}
    shapes = {"features": ["batch", "frames", network.dim(name)]}
    metadata = {}
    if whole.head:
        hop = whole.main.hop
        graphs["logits"] = _in_pieces(_trace(Recogniser(whole.main, whole.head), "logits_"), hop, hop)
        shapes["logits"] = ["batch", "positions", whole.head.output.out_features]
        metadata = {"vocabulary": whole.head.vocabulary.model_dump_json(), "samples_per_position": str(hop)}

    exported = onnx.helper.make_model_gen_version(
        _on_one_input(graphs, shapes), opset_imports=[onnx.helper.make_opsetid("", OPSET)]
    )
    onnx.helper.set_model_props(exported, metadata)
    return exported.SerializeToString()


def _trace(module: nn.Module, prefix: str) -> Any:
    """A graph with one input and one output, all of whose names have the prefix."""
    import onnx

    content = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        # The tracing exporter keeps recurrent layers whole, and so their length free.
        torch.onnx.export(
            module.eval(),
            (torch.zeros(2, SAMPLE_RATE),),
            content,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=OPSET,
            input_names=["audio"],
            output_names=["output"],
            dynamic_axes={"audio": {0: "batch", 1: "piece"}, "output": {0: "batch", 1: "piece_frames"}},
        )
    return onnx.compose.add_prefix_graph(onnx.load_from_string(content.getvalue()).graph, prefix)


def _between(graph: Any, source: str, target: str) -> list[Any]:
    """The graph's nodes, reading `source` and writing `target`."""
    import onnx

    first = onnx.helper.make_node("Identity", [source], [graph.input[0].name])
    last = onnx.helper.make_node("Identity", [graph.output[0].name], [target])
    return [first, *graph.node, last]


def _in_pieces(network: Any, hop: int, frame: int) -> Any:
    """A graph that runs `network` on one piece at a time, so that it equals `features` in bounded memory."""
    import onnx

    margin = round_up(pieces.MARGIN, hop)
    text = IN_PIECES.format(longest=pieces.LONGEST_PIECE, margin=margin, hop=hop, frame=frame, endless=2**62)
    prefix = f"{network.output[0].name}_"
    graph = onnx.compose.add_prefix_graph(onnx.parser.parse_graph(text), prefix)
    body = next(node for node in graph.node if node.op_type == "Loop").attribute[0].g
    nodes = [copy.deepcopy(node) for node in body.node]
    cut_heard, cut_frames = (node for node in nodes if node.op_type == "Slice")
    at = nodes.index(cut_frames)
    del body.node[:]
    body.node.extend([*nodes[:at], *_between(network, cut_heard.output[0], cut_frames.input[0]), *nodes[at:]])
    graph.initializer.extend(network.initializer)
    return graph


def _on_one_input(graphs: dict[str, Any], shapes: dict[str, list[Any]]) -> Any:
    import onnx

    def declared(name: str, shape: list[Any]) -> Any:
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

    return onnx.helper.make_graph(
        [node for name, graph in graphs.items() for node in _between(graph, "audio", name)],
        "cpc-speech",
        [declared("audio", ["batch", "samples"])],
        [declared(name, shape) for name, shape in shapes.items()],
        [weight for graph in graphs.values() for weight in graph.initializer],
    )
