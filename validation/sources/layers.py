"""Every layer of a model, from one pass over the audio."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cpc_speech.data.corpus import BadFiles
from cpc_speech.data.table import Table
from cpc_speech.validation.sources.base import FeatureSource, Result, Use


@dataclass(eq=False)
class JoinedLayers:
    """A source whose frames hold several layers side by side."""

    source: FeatureSource
    layers: list["OneLayer"] = field(default_factory=list)

    def add(self, dim: int, identity: dict[str, Any]) -> "OneLayer":
        """The layer that has the next `dim` columns."""
        first = sum(layer.dim for layer in self.layers)
        self.layers.append(OneLayer(self, slice(first, first + dim), identity))
        return self.layers[-1]


class OneLayer(FeatureSource):
    """It serves as any source does. `Abx` and `Probes` know to compute all of `joined` at once."""

    def __init__(self, joined: JoinedLayers, columns: slice, identity: dict[str, Any]) -> None:
        self.joined = joined
        self.columns = columns
        self.dim = columns.stop - columns.start
        self.identity = identity
        self.frame_rate = joined.source.frame_rate
        self.seen = joined.source.seen

    def features(self, audio: np.ndarray) -> np.ndarray:
        return self.joined.source.features(audio)[:, self.columns]

    def map(self, use: Use[Result], table: Table, bad_files: BadFiles) -> Iterator[tuple[int, Result]]:
        def use_columns(row: int, blocks: Iterator[np.ndarray]) -> Result:
            return use(row, (block[:, self.columns] for block in blocks))

        return self.joined.source.map(use_columns, table, bad_files)
