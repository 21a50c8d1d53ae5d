"""Features that need no training, to stand beside a model's."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpc_speech.data.corpus import BadFiles
from cpc_speech.data.table import Table
from cpc_speech.model.bundle import Model
from cpc_speech.model.features.extractor import Extractor
from cpc_speech.model.layers.frontend import Cepstra, LogMel
from cpc_speech.model.networks.base import Network
from cpc_speech.model.settings import BASELINES, FRAME, MEL_REACH
from cpc_speech.model.storage import digest
from cpc_speech.validation.sources.base import FeatureSource, Result, Use
from cpc_speech.validation.sources.layers import OneLayer
from cpc_speech.validation.sources.network import NetworkSource

CEPSTRA = 13


class LogMelFeatures(Extractor):
    hop = FRAME
    reach = (MEL_REACH, MEL_REACH)
    layers = ("features",)
    streams = True

    def __init__(self) -> None:
        super().__init__()
        self.log_mel = LogMel()

    def measure(self, audio: Tensor) -> Tensor:
        return self.log_mel(audio)

    def next_frames(self, audio: Tensor, positions: slice, layer: str, state: Any) -> tuple[Tensor, Any]:
        return self.measure(audio)[:, positions], None


class MFCC(LogMelFeatures):
    """13 cepstra with their first and second differences."""

    reach = (MEL_REACH + FRAME, MEL_REACH + FRAME)

    def __init__(self) -> None:
        super().__init__()
        self.cepstra = Cepstra(CEPSTRA)

    def measure(self, audio: Tensor) -> Tensor:
        cepstra = self.cepstra(self.log_mel(audio))
        before = torch.cat([cepstra[:, :1], cepstra[:, :-1]], 1)
        after = torch.cat([cepstra[:, 1:], cepstra[:, -1:]], 1)
        return torch.cat([cepstra, (after - before) / 2, after - 2 * cepstra + before], 2)


def standardise(frames: np.ndarray) -> np.ndarray:
    if not len(frames):
        return frames
    centred = frames - frames.mean(0, np.float64)  # float32 leaves a mean behind in long recordings
    return (centred / (centred.std(0) + 1e-5)).astype(np.float32)


class Standardised(NetworkSource):
    """Each dimension has mean 0 and deviation 1 within each utterance."""

    def features(self, audio: np.ndarray) -> np.ndarray:
        return standardise(super().features(audio))

    def map(self, use: Use[Result], table: Table, bad_files: BadFiles) -> Iterator[tuple[int, Result]]:
        return super().map(
            lambda row, blocks: use(row, iter([standardise(np.concatenate([*blocks]))])), table, bad_files
        )


def baseline(name: str) -> NetworkSource:
    kind = Standardised if name == "standardised_mfcc" else NetworkSource
    source = kind((LogMelFeatures() if name == "logmel" else MFCC()).eval())
    source.identity = {"name": name, "sha256": name, "layer": None}
    return source


def baselines(source: FeatureSource, seed: int = 0) -> dict[str, FeatureSource]:
    """With the source's own network untrained, if it is one of ours."""
    found: dict[str, FeatureSource] = {name: baseline(name) for name in BASELINES}
    layer = source.identity["layer"] if isinstance(source, OneLayer) else None
    if isinstance(source, OneLayer):
        source = source.joined.source
    if not isinstance(source, NetworkSource) or not isinstance(source.network, Network):
        return found
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        untrained = Model([source.network.untrained()]).eval()
    twin = NetworkSource(untrained, layer or source.layer)
    twin.identity = {"name": "untrained", "sha256": digest(untrained), "layer": twin.layer}
    return {"untrained": twin, **found}
