"""The seam between features and what judges them: a whole corpus's frames, in bounded memory."""

import uuid
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from tqdm import tqdm

from cpc_speech.data.corpus import BadFiles
from cpc_speech.data.table import Table
from cpc_speech.model.audio import AudioError
from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import FRAME, FRAMES_PER_SECOND, SAMPLE_RATE

Result = TypeVar("Result")
Use = Callable[[int, Iterator[np.ndarray]], Result]


def progress_bar(table: Table) -> tqdm:
    return tqdm(total=len(table), desc="Features", unit="utterance", delay=1, disable=None, leave=False)


class FeatureSource:
    """Override `features` and set `frame_rate`. Frames are repeated or dropped to give 100 a second."""

    frame_rate: float = FRAMES_PER_SECOND
    seen = np.zeros(0, np.int64)  # keys of the utterances that it was trained on

    def features(self, audio: np.ndarray) -> np.ndarray:
        """`[samples]` at 16 kHz to `[frames, dim]`."""
        raise NotImplementedError

    def read(self, table: Table, row: int) -> np.ndarray:
        return self.features(table.read(row))

    @cached_property
    def dim(self) -> int:
        return self.features(np.zeros(SAMPLE_RATE, np.float32)).shape[1]

    @cached_property
    def identity(self) -> dict[str, Any]:
        """Equal `sha256` and `layer` promise equal features. By default, nothing is promised."""
        return {"name": type(self).__name__, "sha256": uuid.uuid4().hex, "layer": None}

    @property
    def title(self) -> str:
        known = self.identity
        return (
            f"{known['file']} (step {known['step']}, {known['layer']})" if "file" in known else known["name"]
        )

    def map(self, use: Use[Result], table: Table, bad_files: BadFiles) -> Iterator[tuple[int, Result]]:
        """Yield `row, use(row, blocks)` for each readable utterance. The blocks are its frames, in order."""
        with progress_bar(table) as bar:
            for row, samples in enumerate(table.length):
                try:
                    frames = np.asarray(self.read(table, row), np.float32)
                    if frames.shape[1:] != (self.dim,) or not np.isfinite(frames).all():
                        raise InputError(
                            f"the features of {table.id[row]} are not finite, or not {self.dim} wide"
                        )
                    frames = frames if len(frames) else np.zeros((1, self.dim), np.float32)
                    nearest = (np.arange(samples // FRAME) + 0.5) * self.frame_rate // FRAMES_PER_SECOND
                    yield row, use(row, iter([frames.take(nearest.astype(int), 0, mode="clip")]))
                except AudioError as error:
                    bad_files.add({table.file[row]: error.reason})
                bar.update()


def sampled_frames(table: Table, limit: int) -> list[np.ndarray]:
    """For each utterance, the frames to keep so that the corpus gives at most `limit`."""
    # At random, since any even spacing would keep in step with some model's stride.
    ends = (table.length // FRAME).cumsum()
    kept = np.sort(np.random.default_rng(0).choice(ends[-1], min(limit, ends[-1]), replace=False))
    parts = np.split(kept, np.searchsorted(kept, ends[:-1]))
    return [part - first for part, first in zip(parts, [0, *ends[:-1]], strict=True)]


def pick_frames(blocks: Iterator[np.ndarray], wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The `wanted` frames (ascending), and the mean of all of them."""
    picked, count, total = [], 0, np.zeros(1)
    for block in blocks:
        picked.append(block[wanted[(wanted >= count) & (wanted < count + len(block))] - count])
        count, total = count + len(block), total + block.sum(0)
    return np.concatenate(picked), (total / max(1, count)).astype(np.float32)
