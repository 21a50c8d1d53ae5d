"""A layer of one of our own networks as a feature source."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from cpc_speech.data.table import Table
from cpc_speech.model.audio import AudioError
from cpc_speech.model.bundle import Model
from cpc_speech.model.errors import InputError
from cpc_speech.model.features.extractor import Extractor
from cpc_speech.model.features.pieces import LONGEST_PIECE
from cpc_speech.model.features.streaming import BatchStream
from cpc_speech.model.settings import ALL_LAYERS, FRAME, SAMPLE_RATE, Layer
from cpc_speech.model.storage import ModelFile
from cpc_speech.validation.sources.base import FeatureSource
from cpc_speech.validation.sources.layers import JoinedLayers
from cpc_speech.validation.sources.threaded import Found, ThreadedSource

BATCH_SAMPLES = 120 * SAMPLE_RATE
BATCH_ROWS = 32


def _batches(lengths: np.ndarray) -> Iterator[list[int]]:
    """Rows of similar length, longest first."""
    order = np.argsort(-lengths, kind="stable")
    at = 0
    while at < len(order):
        longest = max(1, lengths[order[at]])
        size = 1 if longest > LONGEST_PIECE else min(BATCH_ROWS, BATCH_SAMPLES // longest)
        yield order[at : at + size].tolist()
        at += size


class NetworkSource(ThreadedSource):
    """One layer of a model. A network that streams takes utterances in batches."""

    network: Extractor

    def __init__(self, model: Model | Extractor | ModelFile, layer: Layer = None) -> None:
        self.model = model.model if isinstance(model, ModelFile) else model
        try:
            self.network, self.layer = self.model.find(layer)
        except InputError as error:
            raise InputError(f"{model.path}: {error}" if isinstance(model, ModelFile) else error) from None
        self.dim = self.network.dim(self.layer)
        if isinstance(model, ModelFile):
            self.seen = model.seen
            self.identity = {
                "file": str(model.path),
                "step": model.step,
                "sha256": model.digest,
                "layer": layer or self.layer,
                "is_default_layer": (self.network, self.layer) == self.model.find(None),
                "settings": {name: each.settings.model_dump() for name, each in model.model.networks.items()},
            }
            if self.network.uses_bf16:
                self.identity["precision"] = "bf16"

    def at(self, layer: str) -> Self:
        """Another layer of the same model."""
        other = type(self)(self.model, layer)
        other.seen = self.seen
        other.identity = self._identity_at(layer)
        return other

    def _identity_at(self, layer: str) -> dict[str, Any]:
        if not self.identity["layer"]:
            return self.identity
        return self.identity | {"layer": layer, "is_default_layer": layer == self.model.layers[0]}

    def every_layer(self) -> dict[str, FeatureSource]:
        """By name, from the input on. The layers of one network are computed together."""
        found: dict[str, FeatureSource] = {}
        for network in self.model.networks.values() if isinstance(self.model, Model) else [self.model]:
            names = network.layers_by_depth
            together = NetworkSource(network, ALL_LAYERS if len(names) > 1 else names[0])
            together.seen = self.seen
            joined = JoinedLayers(together)
            found |= {name: joined.add(network.dim(name), self._identity_at(name)) for name in names}
        return found

    def features(self, audio: np.ndarray) -> np.ndarray:
        return self.network.features(audio, layer=self.layer)

    def batches(self, table: Table) -> list[list[int]]:
        return list(_batches(table.length)) if self.network.streams else super().batches(table)

    def compute(self, table: Table, rows: list[int]) -> Found:
        lengths = table.end[rows] - table.start[rows]
        unreadable: Found = {}
        audio = np.zeros((len(rows), lengths[0]), np.float32)
        for samples, row, length in zip(audio, rows, lengths, strict=True):
            try:
                samples[:length] = table.read(row)
            except AudioError as error:
                unreadable[row] = error
        if self.network.streams:
            frames = BatchStream(self.network, self.layer, len(rows)).push(audio, last=True)
        else:
            frames = self.network.features(audio[0], layer=self.layer)[None]
        found = {row: x[: length // FRAME] for row, x, length in zip(rows, frames, lengths, strict=True)}
        return found | unreadable

    def frame_blocks(self, table: Table, row: int) -> Iterator[np.ndarray]:
        samples = int(table.end[row] - table.start[row])
        return self.network.blocks(
            lambda start, end: table.read(row, start, end - start), samples, self.layer
        )
