"""The part of a corpus's features that the probes hold in memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np

from cpc_speech.data.corpus import BadFiles
from cpc_speech.data.table import Table
from cpc_speech.validation.sources.base import FeatureSource, pick_frames


@dataclass(frozen=True)
class Features:
    """Sampled frames and each utterance's mean. Rows of utterances that could not be read are NaN."""

    frames: np.ndarray
    pooled: np.ndarray

    def columns(self, chosen: slice) -> "Features":
        return Features(np.array(self.frames[:, chosen]), np.array(self.pooled[:, chosen]))


def compute_features(
    source: FeatureSource,
    table: Table,
    wanted: list[np.ndarray],
    bad_files: BadFiles,
    scratch: IO[bytes] | None = None,
) -> Features:
    """`wanted` has, for each utterance, the numbers of the frames to keep. A file `scratch` can hold them."""
    ends = np.cumsum([len(frames) for frames in wanted])
    shape = (ends[-1], source.dim)
    frames = np.memmap(scratch, np.float32, "w+", shape=shape) if scratch else np.empty(shape, np.float32)
    frames[:] = np.nan
    pooled = np.full((len(table), source.dim), np.nan, np.float32)

    def pick(row: int, blocks: Iterator[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        return pick_frames(blocks, wanted[row])

    for row, (picked, mean) in source.map(pick, table, bad_files):
        frames[ends[row] - len(picked) : ends[row]] = picked
        pooled[row] = mean
    return Features(frames, pooled)


def utterance_of_frames(wanted: list[np.ndarray]) -> np.ndarray:
    """For each row of `Features.frames`, its row in the table."""
    return np.arange(len(wanted)).repeat([len(frames) for frames in wanted])
