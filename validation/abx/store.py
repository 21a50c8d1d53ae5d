"""The items' frames, at unit length in a file, so that memory does not grow with the corpus.

A frame that repeats the one before is kept once. Models of 50 frames a second repeat every other.
"""

import os
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np


class Frames(NamedTuple):
    distinct: np.ndarray  # [distinct frames, dim]
    is_new: np.ndarray  # for each frame, whether it moves on to the next of them


def covered(first: np.ndarray, end: np.ndarray) -> np.ndarray:
    """The frames that lie within any of the spans."""
    size = end.max() + 1
    return np.flatnonzero((np.bincount(first, minlength=size) - np.bincount(end, minlength=size)).cumsum())


class FrameStore:
    def __init__(self, file: IO[bytes], first: np.ndarray, end: np.ndarray, dim: int) -> None:
        """`first` and `end` are each item's frames within its utterance."""
        self.file, self.first, self.end, self.dim = file, first, end, dim
        self.offset = np.full(len(first), -1)  # in the file
        self.is_new: dict[int, np.ndarray] = {}

    def write(self, items: np.ndarray, blocks: Iterator[np.ndarray]) -> None:
        """The items of one utterance, from its frames."""
        first, end = self.first[items], self.end[items]
        wanted, start, done, changes = covered(first, end), self.file.tell(), 0, []
        for block in blocks:
            rows = wanted[(wanted >= done) & (wanted < done + len(block))] - done
            changes.append(np.append(True, (block[1:] != block[:-1]).any(1))[rows])
            changes[-1] |= np.diff(rows, prepend=-2) > 1
            frames = block[rows[changes[-1]]]
            frames /= np.sqrt(np.einsum("td,td->t", frames, frames))[:, None] + 1e-12
            self.file.write(frames.data)
            done += len(block)
        self.file.flush()
        is_new, places = np.concatenate(changes), np.searchsorted(wanted, first)
        self.offset[items] = start + 4 * self.dim * (is_new.cumsum()[places] - 1)
        for item, place, length in zip(items.tolist(), places.tolist(), (end - first).tolist(), strict=True):
            self.is_new[item] = is_new[place + 1 : place + length]

    def has(self, items: np.ndarray) -> np.ndarray:
        return self.offset[items] >= 0

    def read(self, item: int) -> Frames:
        is_new = np.append(True, self.is_new[item])
        data = os.pread(self.file.fileno(), 4 * self.dim * int(np.count_nonzero(is_new)), self.offset[item])
        return Frames(np.frombuffer(data, np.float32).reshape(-1, self.dim), is_new)
