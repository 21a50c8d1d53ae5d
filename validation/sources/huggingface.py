"""One layer of a Hugging Face speech encoder, such as wav2vec 2.0, HuBERT, WavLM or Whisper."""

import json
import math
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any, Literal

import numpy as np
import torch
from torch.nn.utils import parametrize

from cpc_speech.data.table import Table
from cpc_speech.model.errors import InputError
from cpc_speech.model.features.inference import evaluating
from cpc_speech.model.features.pieces import cut, in_pieces, without_margins
from cpc_speech.model.layers.blocks import layer_norm
from cpc_speech.model.settings import SAMPLE_RATE
from cpc_speech.model.storage import weights_digest
from cpc_speech.validation.sources.base import FeatureSource
from cpc_speech.validation.sources.fast_layers import speed_up_for_cpu
from cpc_speech.validation.sources.hf_encoders import WaveformEncoder, WhisperEncoder
from cpc_speech.validation.sources.layers import JoinedLayers
from cpc_speech.validation.sources.threaded import ThreadedSource

Encoder = WaveformEncoder | WhisperEncoder
ENCODERS: tuple[type[Encoder], ...] = (WaveformEncoder, WhisperEncoder)

REVISION = 2  # of the identity: raise it when the same weights come to give other features
# The settings of the model and of its preprocessor that change features without changing weights.
IDENTIFYING_SETTINGS = (
    "model_type",
    "conv_stride",
    "num_attention_heads",
    "do_stable_layer_norm",
    "layer_norm_eps",
    "hidden_act",
    "feat_extract_activation",
    "activation_function",
    "do_normalize",
    "hop_length",
    "n_fft",
)


class HuggingFaceSource(ThreadedSource):
    """Layer 0 is the transformer's input, and layer N the output of its Nth block.

    The last layer, which None stands for, is the encoder's output, after any final layer norm.
    Of several layers, each is layer-normalised and they are joined, from one pass over the audio.
    `all` joins every layer as it is, for `every_layer`.
    The model computes in `dtype`; the features are float32 in any case.
    """

    most_workers = 8

    def __init__(
        self,
        name: str,
        layers: int | Sequence[int] | Literal["all"] | None = None,
        device: str | torch.device = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        if not find_spec("transformers"):
            raise InputError("checkpoint=hf:... needs the transformers package: pip install transformers")
        self.normalises = layers != "all"
        wanted = [] if layers == "all" else [layers] if isinstance(layers, int) else sorted(set(layers or ()))
        on_cpu = torch.device(device).type == "cpu"
        attention = (
            "eager" if on_cpu and dtype == torch.bfloat16 else None
        )  # the fused kernel is slower there
        with _quietly():
            self.encoder, self.layer = _load(name, wanted[-1] if wanted else None, attention)
        if layers == "all":
            wanted = list(range(self.layer + 1))
        self.earlier_outputs = threading.local()
        self._listen_to(wanted[:-1], name)
        model = self.network = self.encoder.model
        self.dim = model.config.hidden_size * max(1, len(wanted))
        self.frame_rate = SAMPLE_RATE / self.encoder.hop
        self.longest_piece = without_margins(self.encoder.longest_input, self.encoder.hop)
        self.identity = {"name": f"hf:{name}", "sha256": _digest(self.encoder, dtype), "layer": self.layer}
        if len(wanted) > 1:
            self.identity["layer"] = wanted

        for module in list(model.modules()):
            if parametrize.is_parametrized(module, "weight"):  # weight norm: apply it once, in float32
                parametrize.remove_parametrizations(module, "weight")
        model.to(device, dtype)
        if on_cpu:
            speed_up_for_cpu(model)

        # A conformer caches its positions in the model, and on a GPU `evaluating` sets global flags.
        shares_state = model.config.model_type == "wav2vec2-conformer" or model.device.type == "cuda"
        self.lock = threading.Lock() if shares_state else nullcontext()

    def _listen_to(self, layers: list[int], name: str) -> None:
        """A layer's output is the next block's input."""
        if layers and hasattr(self.encoder.model.config, "squeeze_factor"):
            raise InputError(f"hf:{name} changes its frame rate between layers: give one layer")

        def keep(block: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
            self.earlier_outputs.frames.append(inputs[0][0])

        for layer in layers:
            self.encoder.model.encoder.layers[layer].register_forward_pre_hook(keep)

    def features(self, audio: np.ndarray) -> np.ndarray:
        """A frame for each `1 / frame_rate` seconds begun. Several threads may call this at once."""
        hop = self.encoder.hop
        pieces = in_pieces(
            self._frames,
            lambda start, end: audio[start:end],
            len(audio),
            hop,
            hop,
            self.encoder.longest_input,
        )
        return np.concatenate(list(pieces))

    def frame_blocks(self, table: Table, row: int) -> Iterator[np.ndarray]:
        samples = int(table.end[row] - table.start[row])
        for piece in cut(samples, self.encoder.hop, self.longest_piece):
            audio = table.read(row, piece.heard.start, piece.heard.stop - piece.heard.start)
            frames = self._frames(audio)[piece.own_frames(self.encoder.hop)]
            if not np.isfinite(frames).all():
                raise InputError(f"the features of {table.id[row]} are not finite")
            yield self._every_10_ms(frames, piece.own.stop - piece.own.start)

    def every_layer(self) -> dict[str, FeatureSource]:
        """By number, of a source that was opened with `all`."""
        joined = JoinedLayers(self)
        dim = self.encoder.model.config.hidden_size
        return {
            str(number): joined.add(dim, self.identity | {"layer": number})
            for number in range(self.layer + 1)
        }

    def _frames(self, audio: np.ndarray) -> np.ndarray:
        if not len(audio):
            return np.zeros((0, self.dim), np.float32)
        earlier = self.earlier_outputs.frames = []  # type: ignore[var-annotated]
        with self.lock, evaluating(self.encoder.model):
            frames = self.encoder(np.asarray(audio, np.float32))
        if earlier:
            frames = torch.cat(
                [layer_norm(x.float()) if self.normalises else x for x in (*earlier, frames)], 1
            )
        count = math.ceil(len(audio) / self.encoder.hop)  # the rest are of padding
        return frames[:count].float().cpu().numpy()


def _load(name: str, layer: int | None, attention: str | None) -> tuple[Encoder, int]:
    import transformers

    with _refusing_failures(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    kind = next((kind for kind in ENCODERS if config.model_type in kind.MODEL_TYPES), None)
    if kind is None:
        known = ", ".join(model_type for kind in ENCODERS for model_type in kind.MODEL_TYPES)
        raise InputError(f"hf:{name} is of type {config.model_type}, and not a speech encoder of: {known}")
    layer = config.num_hidden_layers if layer is None else layer
    if not 0 <= layer <= config.num_hidden_layers:
        raise InputError(f"hf:{name} has layers 0 to {config.num_hidden_layers}, not {layer}")

    with _refusing_failures(name):
        preprocessor = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
    if preprocessor.sampling_rate != SAMPLE_RATE:
        raise InputError(
            f"hf:{name} takes audio at {preprocessor.sampling_rate} Hz, and only {SAMPLE_RATE} Hz is "
            "supported: write its features to a folder, and give that as features="
        )

    with _refusing_failures(name):
        model, report = kind.model_class().from_pretrained(
            name,
            config=config,
            dtype=torch.float32,
            attn_implementation=attention,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        encoder = kind(model.eval(), preprocessor, layer)
        with evaluating(model):  # a preprocessor that does not fit the model shows only in use
            encoder(np.zeros(encoder.hop, np.float32))
    _check_weights(name, _used_weights(model), report)
    return encoder, layer


def _used_weights(model: Any) -> dict[str, torch.Tensor]:
    """In the order of their names. Only training uses the vector that stands for masked frames."""
    return {key: weight for key, weight in sorted(model.state_dict().items()) if key != "masked_spec_embed"}


def _check_weights(name: str, weights: dict[str, torch.Tensor], report: dict[str, Any]) -> None:
    """transformers fills in with random numbers whatever it does not find."""
    # Depending on the version, an entry is a name, or a name and two shapes.
    mismatched = {entry if isinstance(entry, str) else entry[0] for entry in report["mismatched_keys"]}
    faults = {
        "are missing": weights.keys() & set(report["missing_keys"]),
        "do not have the shapes that config.json gives": weights.keys() & mismatched,
        # Heads and later layers are rightly left over, but no part of the convolutions is.
        "have no place in the model of config.json": {
            key for key in report["unexpected_keys"] if "feature_extractor.conv_layers." in key
        },
        "are not finite": {key for key, weight in weights.items() if not weight.isfinite().all()},
    }
    for fault, keys in faults.items():
        if keys:
            raise InputError(f"hf:{name} cannot be used: {len(keys)} weights {fault}, such as {min(keys)}")


def _digest(encoder: Encoder, dtype: torch.dtype) -> str:
    settings = [
        getattr(owner, key, None)
        for owner in (encoder.model.config, encoder.preprocessor)
        for key in IDENTIFYING_SETTINGS
    ]
    return weights_digest(_used_weights(encoder.model), json.dumps([REVISION, str(dtype), settings]))


@contextmanager
def _refusing_failures(name: str) -> Iterator[None]:
    """Damaged files raise errors of many classes, from several libraries."""
    try:
        yield
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(f"hf:{name} cannot be loaded: {reason}") from error


@contextmanager
def _quietly() -> Iterator[None]:
    """No report on the heads that go unused, and no progress bars off a terminal."""
    from transformers.utils import logging

    with ExitStack() as restore, warnings.catch_warnings(action="ignore"):
        restore.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled() and not sys.stderr.isatty():
            restore.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield
