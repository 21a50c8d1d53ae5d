"""The items' frames, at unit length in a file, so that memory does not grow with the corpus.

A frame that repeats the one before is kept once. Models of 50 frames a second repeat every other.
"""

import threading
from typing import IO, NamedTuple

import numpy as np


class Frames(NamedTuple):
    distinct: np.ndarray  # [distinct frames, dim]
    is_new: np.ndarray  # for each frame, whether it moves on to the next of them


def covered(first: np.ndarray, end: np.ndarray) -> np.ndarray:
    """The frames that lie within any of the spans."""
    size = end.max() + 1
    open_spans = (np.bincount(first, minlength=size) - np.bincount(end, minlength=size)).cumsum()
    return np.flatnonzero(open_spans)


class FrameStore:
    """Write every utterance, then read from any number of threads."""

    def __init__(self, file: IO[bytes], first: np.ndarray, end: np.ndarray, dim: int) -> None:
        """`first` and `end` are each item's frames within its utterance."""
        self.file = file
        self.first = first
        self.end = end
        self.dim = dim
        self.frame_bytes = dim * np.dtype(np.float32).itemsize
        self.offset = np.full(len(first), -1)  # of each item in the file
        self.is_new: dict[int, np.ndarray] = {}  # for each item, of its frames after the first
        self.position_lock = threading.Lock()

    def write(self, items: np.ndarray, block: np.ndarray, start: int) -> None:
        """The frames of one utterance's items that lie in a block, which begins at its frame `start`."""
        if not start:
            self._wanted = covered(self.first[items], self.end[items])
            self._utterance_offset = self.file.tell()
            self._written: list[np.ndarray] = []
        rows = self._wanted[(self._wanted >= start) & (self._wanted < start + len(block))] - start
        differs = np.append(True, (block[1:] != block[:-1]).any(1))[rows]
        follows_gap = np.diff(rows, prepend=-2) > 1
        is_new = differs | follows_gap
        frames = block[rows[is_new]]
        frames /= np.sqrt(np.einsum("td,td->t", frames, frames))[:, None] + 1e-12
        self.file.write(frames.data)
        self._written.append(is_new)

    def end_utterance(self, items: np.ndarray) -> None:
        """Its items can be read from now on."""
        self.file.flush()
        first = self.first[items]
        lengths = self.end[items] - first
        is_new = np.concatenate(self._written)
        places = np.searchsorted(self._wanted, first)
        self.offset[items] = self._utterance_offset + self.frame_bytes * (is_new.cumsum()[places] - 1)
        for item, place, length in zip(items.tolist(), places.tolist(), lengths.tolist(), strict=True):
            self.is_new[item] = is_new[place + 1 : place + length]

    def has(self, items: np.ndarray) -> np.ndarray:
        return self.offset[items] >= 0

    def read(self, item: int) -> Frames:
        is_new = np.append(True, self.is_new[item])
        size = self.frame_bytes * int(np.count_nonzero(is_new))
        with self.position_lock:
            self.file.seek(self.offset[item])
            data = self.file.read(size)
        return Frames(np.frombuffer(data, np.float32).reshape(-1, self.dim), is_new)
