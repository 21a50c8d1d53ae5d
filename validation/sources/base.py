"""The seam between features and what judges them: a whole corpus's frames, in bounded memory."""

import math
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
from cpc_speech.validation.sources.pooling import FrameMean

Result = TypeVar("Result")
Use = Callable[[int, Iterator[np.ndarray]], Result]

# By how much an utterance's frames may miss its duration, since models differ in how they treat its ends.
SLACK_SECONDS = 0.1
SLACK_FRAMES = 2


def progress_bar(table: Table) -> tqdm:
    return tqdm(total=len(table), desc="Features", unit="utterance", delay=1, disable=None, leave=False)


class FeatureSource:
    """Override `features` and set `frame_rate`. Frames are repeated or dropped to give 100 a second."""

    frame_rate: float = FRAMES_PER_SECOND
    seen = np.zeros(0, np.int64)  # keys of the utterances that it was trained on

    def features(self, audio: np.ndarray) -> np.ndarray:
        """`[samples]` at 16 kHz to `[frames, dim]`. Frame t describes t to t + 1 over `frame_rate`."""
        raise NotImplementedError

    def read(self, table: Table, row: int) -> np.ndarray:
        return self.features(table.read(row))

    @cached_property
    def dim(self) -> int:
        frames = np.asarray(self.features(np.zeros(SAMPLE_RATE, np.float32)))
        self.check_shape(frames, SAMPLE_RATE, f"the output of {self.title}")
        return frames.shape[1]

    @cached_property
    def identity(self) -> dict[str, Any]:
        """Equal `sha256` and `layer` promise equal features. By default, nothing is promised."""
        return {"name": type(self).__name__, "sha256": uuid.uuid4().hex, "layer": None}

    @property
    def title(self) -> str:
        identity = self.identity
        if "file" in identity:
            return f"{identity['file']} (step {identity['step']}, {identity['layer']})"
        return identity["name"]

    def check_shape(self, frames: np.ndarray, samples: int, name: str) -> None:
        """Refuse frames that are not of `samples` of audio at `frame_rate`: they would be misaligned."""
        if not 0 < self.frame_rate < math.inf:
            raise InputError(f"frame_rate must be a number above 0, not {self.frame_rate}")
        seconds = samples / SAMPLE_RATE
        slack = SLACK_FRAMES + SLACK_SECONDS * self.frame_rate
        is_matrix = frames.ndim == 2 and frames.shape[1] > 0
        if not is_matrix or abs(len(frames) - seconds * self.frame_rate) > slack:
            raise InputError(
                f"{name} has shape {frames.shape} for {seconds:.2f} s of audio, which is not "
                f"[frames, dim] at frame_rate={self.frame_rate:g}"
            )

    def read_checked(self, table: Table, row: int) -> np.ndarray:
        """An utterance's frames at `frame_rate`: finite, float32, `dim` wide and of the right number."""
        frames = np.asarray(self.read(table, row), np.float32)
        name = table.id[row]
        self.check_shape(frames, int(table.end[row] - table.start[row]), f"{self.title}'s output for {name}")
        if frames.shape[1] != self.dim or not np.isfinite(frames).all():
            raise InputError(f"the features of {name} are not finite, or not {self.dim} wide")
        return frames

    def frame_blocks(self, table: Table, row: int) -> Iterator[np.ndarray]:
        """An utterance's frames at 100 a second. A source may give those of long audio in several blocks."""
        return iter(
            [self._every_10_ms(self.read_checked(table, row), int(table.end[row] - table.start[row]))]
        )

    def map(self, use: Use[Result], table: Table, bad_files: BadFiles) -> Iterator[tuple[int, Result]]:
        """Yield `row, use(row, blocks)` for each readable utterance. The blocks are its frames, in order."""
        with progress_bar(table) as bar:
            for row in range(len(table)):
                try:
                    yield row, use(row, self.frame_blocks(table, row))
                except AudioError as error:
                    bad_files.add({table.file[row]: error.reason})
                bar.update()

    def features_every_10_ms(self, audio: np.ndarray) -> np.ndarray:
        return self._every_10_ms(self.features(audio), len(audio))

    def _every_10_ms(self, frames: np.ndarray, samples: int) -> np.ndarray:
        """For each 10 ms of the audio, the frame that covers its middle."""
        if not len(frames):
            return np.zeros((samples // FRAME, self.dim), np.float32)
        middles = np.arange(samples // FRAME) + 0.5
        covering = middles * self.frame_rate // FRAMES_PER_SECOND
        return frames.take(covering.astype(int), axis=0, mode="clip")


def sampled_frames(table: Table, limit: int) -> list[np.ndarray]:
    """For each utterance, the frames to keep so that the corpus gives at most `limit`."""
    # At random, since any even spacing would keep in step with some model's stride.
    ends = (table.length // FRAME).cumsum()
    kept = np.sort(np.random.default_rng(0).choice(ends[-1], min(limit, ends[-1]), replace=False))
    parts = np.split(kept, np.searchsorted(kept, ends[:-1]))
    return [part - first for part, first in zip(parts, [0, *ends[:-1]], strict=True)]


def pick_frames(blocks: Iterator[np.ndarray], wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The `wanted` frames (ascending), and the mean of all of them."""
    picked = []
    mean = FrameMean()
    for block in blocks:
        rows = wanted - mean.count
        picked.append(block[rows[(rows >= 0) & (rows < len(block))]])
        mean.add(block)
    return np.concatenate(picked), mean.value()
