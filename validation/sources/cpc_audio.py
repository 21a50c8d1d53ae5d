"""A checkpoint of facebookresearch/CPC_audio, read without running pickled code."""

import json
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpc_speech.model.errors import InputError
from cpc_speech.model.features import evaluating, in_pieces
from cpc_speech.model.settings import FRAME, WAVEFORM_STRIDES
from cpc_speech.model.storage import weights_digest
from cpc_speech.validation.sources.base import FeatureSource

EPSILON = 1e-5
RECURRENT: dict[int, Any] = {4: nn.LSTM, 3: nn.GRU, 1: nn.RNN}  # by their number of gates


class CpcAudioSource(FeatureSource):
    """Its training checkpoints, and the published one. The layers are `context` and `encoder`."""

    def __init__(self, path: Path, layer: str | None = None, device: str | torch.device = "cpu") -> None:
        if layer not in (None, "context", "encoder"):
            raise InputError(f"{path} has the layers context and encoder, not {layer!r}")
        try:
            stored = torch.load(path, device, weights_only=True)
            self.weights = weights = stored["weights" if "weights" in stored else "gEncoder"]
            width = len(weights["gEncoder.conv4.weight"])
        except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, TypeError, IndexError, ValueError):
            raise InputError(
                f"{path} is not a model file, nor a CPC_audio checkpoint with the convolutional encoder: "
                "give a run folder or its best or last.safetensors"
            ) from None
        beside = path.with_name("checkpoint_args.json")
        settings = json.loads(beside.read_bytes()) if beside.exists() else stored.get("config", {})
        recurrent = {name[12:]: x for name, x in weights.items() if name.startswith("gAR.baseNet.")}
        is_channel_norm = weights.get("gEncoder.batchNorm0.weight", torch.ones(0)).ndim == 3
        if not (recurrent and is_channel_norm) or settings.get("cpc_mode"):
            raise InputError(
                f"{path}: CPC_audio models need normMode=layerNorm, a recurrent arMode and no cpc_mode"
            )
        rows, hidden = recurrent["weight_hh_l0"].shape
        self.rnn = RECURRENT[rows // hidden](width, hidden, len(recurrent) // 4, device="meta").eval()
        self.rnn.load_state_dict(recurrent, assign=True)
        self.layer, self.device = layer or "context", device
        self.identity = {"name": str(path), "sha256": weights_digest(weights), "layer": self.layer}

    def features(self, audio: np.ndarray) -> np.ndarray:
        state, blocks = None, []
        with evaluating(self.rnn):
            for frames in in_pieces(self._encode, lambda a, b: audio[a:b], len(audio), FRAME, FRAME):
                if self.layer == "context":
                    frames, state = self.rnn(frames, state)
                blocks.append(frames.cpu().numpy())
        return np.concatenate(blocks)

    def _encode(self, audio: np.ndarray) -> Tensor:
        x = torch.from_numpy(np.pad(audio, (0, max(0, FRAME - len(audio)))))[None].to(self.device)
        for n, stride in enumerate(WAVEFORM_STRIDES):
            conv, norm = (
                [self.weights[f"gEncoder.{part}{n}.{w}"] for w in ("weight", "bias")]
                for part in ("conv", "batchNorm")
            )
            x = F.conv1d(x, conv[0], conv[1], stride, (stride + 1) // 2)
            x = ((x - x.mean(0)) * (x.var(0) + EPSILON).rsqrt() * norm[0][0] + norm[1][0]).relu()
        return x.T
