"""A checkpoint of facebookresearch/CPC_audio, read without running pickled code."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpc_speech.model.errors import InputError
from cpc_speech.model.features.inference import evaluating
from cpc_speech.model.features.pieces import in_pieces
from cpc_speech.model.settings import FRAME, SAMPLE_RATE
from cpc_speech.model.storage import weights_digest
from cpc_speech.validation.sources.base import FeatureSource

STRIDES = (5, 4, 2, 2, 2)  # of its convolutions, each with a kernel of twice its stride
EPSILON = 1e-5
RNN_PREFIX = "gAR.baseNet."
RNN_BY_GATES: dict[int, Any] = {4: nn.LSTM, 3: nn.GRU, 1: nn.RNN}
WEIGHTS_PER_RNN_LAYER = 4


class CpcAudioSource(FeatureSource):
    """Its training checkpoints, and the published one. The layers are `context` and `encoder`."""

    def __init__(self, path: Path, layer: str | None = None, device: str | torch.device = "cpu") -> None:
        if layer not in (None, "context", "encoder"):
            raise InputError(f"{path} has the layers context and encoder, not {layer!r}")
        self.layer = layer or "context"
        self.device = device
        self.weights, settings = _read(path, device)
        _check_architecture(path, self.weights, settings)
        try:
            self.rnn = _build_rnn(self.weights)
            frames = self.features(np.zeros(SAMPLE_RATE, np.float32))
        except (KeyError, IndexError, RuntimeError, ValueError):
            raise InputError(f"{path} is damaged: some weights are missing or have the wrong shape") from None
        if not np.isfinite(frames).all():
            raise InputError(f"{path} is damaged: some weights are not finite")
        self.dim = frames.shape[1]
        self.identity = {"name": str(path), "sha256": weights_digest(self.weights), "layer": self.layer}

    def features(self, audio: np.ndarray) -> np.ndarray:
        blocks = []
        state = None
        pieces = in_pieces(self._encode, lambda start, end: audio[start:end], len(audio), FRAME, FRAME)
        with evaluating(self.rnn):
            for frames in pieces:
                if self.layer == "context":
                    frames, state = self.rnn(frames, state)
                blocks.append(frames.cpu().numpy())
        return np.concatenate(blocks)

    def _encode(self, audio: np.ndarray) -> Tensor:
        at_least_one_frame = np.pad(audio, (0, max(0, FRAME - len(audio))))
        x = torch.from_numpy(at_least_one_frame)[None].to(self.device)  # [channels, time]
        for n, stride in enumerate(STRIDES):
            conv = f"gEncoder.conv{n}"
            norm = f"gEncoder.batchNorm{n}"  # over channels, despite its name
            padding = (stride + 1) // 2
            x = F.conv1d(x, self.weights[f"{conv}.weight"], self.weights[f"{conv}.bias"], stride, padding)
            x = (x - x.mean(0)) * (x.var(0) + EPSILON).rsqrt()
            x = F.relu(x * self.weights[f"{norm}.weight"][0] + self.weights[f"{norm}.bias"][0])
        return x.T


def _read(path: Path, device: str | torch.device) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The weights, and the settings of the run that made them."""
    with path.open("rb") as file:
        try:
            stored = torch.load(file, device, weights_only=True)
            found = stored["weights"] if "weights" in stored else stored["gEncoder"]
            weights = {name: weight.float() for name, weight in found.items()}
        except Exception:  # a damaged file raises errors of many classes
            weights = {}
    if "gEncoder.conv4.weight" not in weights:
        raise InputError(
            f"{path} is not a model file, nor a CPC_audio checkpoint with the convolutional encoder: "
            "give a run folder or its best or last.safetensors"
        )
    beside = path.with_name("checkpoint_args.json")
    try:
        return weights, dict(json.loads(beside.read_bytes()) if beside.exists() else stored.get("config", {}))
    except (ValueError, TypeError):
        raise InputError(f"the settings in {beside if beside.exists() else path} are damaged") from None


def _check_architecture(path: Path, weights: dict[str, Tensor], settings: dict[str, Any]) -> None:
    is_recurrent = any(name.startswith(RNN_PREFIX) for name in weights)
    first_norm = weights.get("gEncoder.batchNorm0.weight")
    has_channel_norm = first_norm is not None and first_norm.ndim == 3
    if not is_recurrent or not has_channel_norm or settings.get("cpc_mode"):
        raise InputError(
            f"{path}: CPC_audio models need normMode=layerNorm, a recurrent arMode and no cpc_mode"
        )
    for n, stride in enumerate(STRIDES):
        kernel = weights.get(f"gEncoder.conv{n}.weight")
        if kernel is not None and kernel.shape[-1:] != (2 * stride,):
            raise InputError(f"{path} has other convolutions than CPC_audio's, so its frame rate is unknown")


def _build_rnn(weights: dict[str, Tensor]) -> nn.Module:
    own = {name.removeprefix(RNN_PREFIX): x for name, x in weights.items() if name.startswith(RNN_PREFIX)}
    width = len(weights["gEncoder.conv4.weight"])
    rows, hidden = own["weight_hh_l0"].shape
    kind = RNN_BY_GATES[rows // hidden]
    rnn = kind(width, hidden, len(own) // WEIGHTS_PER_RNN_LAYER, device="meta")
    rnn.load_state_dict(own, assign=True)
    return rnn.eval()
