"""Which windows make up each batch: a pure function of the seed and the batch's number."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cpc_speech.data.table import Table, number_texts
from cpc_speech.model.settings import round_up


class Windows(NamedTuple):
    """One batch, before any audio is read."""

    rows: np.ndarray
    offsets: np.ndarray  # from each utterance's start
    speakers: np.ndarray
    samples: int  # the padded length


@dataclass(frozen=True)
class WindowShape:
    """What the model needs of a window, in samples."""

    samples: int
    hop: int  # every padded length is a multiple of this
    shortest: int  # the least that gives one prediction
    horizon: int  # padding that lets a clip's last frames be predicted from every distance
    buckets: int = 4
    slack: float = 0  # padding, as a share, into which a whole utterance can be slowed down
    align: int = 1  # a window begins a multiple of this into its utterance

    def padded(self, lengths: np.ndarray) -> np.ndarray:
        """The length bucket of each utterance."""
        size = round_up(math.ceil(self.samples / self.buckets), self.hop)
        sizes_needed = np.ceil((lengths + self.horizon) / size).astype(np.int64)
        return np.minimum(sizes_needed * size, self.samples)

    def windows_per_bucket(self, lengths: np.ndarray) -> dict[int, int]:
        """How many windows of each padded length make an epoch."""
        padded = self.padded(lengths)
        spans = lengths.clip(min=self.samples)
        return {int(size): int(spans[padded == size].sum()) // self.samples for size in np.unique(padded)}


class BatchPlan:
    """Batches are numbered from the start of training; ranks and micro-batches take turns.

    An epoch lays the utterances of each length bucket end to end and marks a point every
    window, so audio is sampled in proportion to its length and a short clip appears once.
    `together` windows in a row come from one speaker, where the corpus allows.
    """

    def __init__(
        self, table: Table, shape: WindowShape, batch_sizes: Mapping[int, int], together: int, seed: int
    ) -> None:
        self.lengths = table.length
        self.shape = shape
        self.batch_sizes = batch_sizes
        self.together = together
        self.seed = seed
        # Without a label, only an utterance's own audio is known to be of its speaker.
        self.speakers = np.where(table.speaker == "", -1 - np.arange(len(table)), number_texts(table.speaker))
        self.counts = shape.windows_per_bucket(self.lengths)
        padded = shape.padded(self.lengths)
        self.buckets = {size: np.flatnonzero(padded == size) for size in self.counts}
        self.batches_per_epoch = sum(
            math.ceil(count / batch_sizes[size]) for size, count in self.counts.items()
        )
        self._epoch = -1

    def __getitem__(self, number: int) -> Windows:
        epoch, index = divmod(number, self.batches_per_epoch)
        if epoch != self._epoch:
            self._lay_out(epoch)
        size, first = map(int, self._batches[index])
        rows, offsets = (column[first : first + self.batch_sizes[size]] for column in self._windows[size])
        shape = self.shape
        samples = math.ceil(size / shape.hop / (1 - shape.slack)) * shape.hop
        return Windows(rows, offsets - offsets % shape.align, self.speakers[rows], samples)

    def _lay_out(self, epoch: int) -> None:
        random = np.random.default_rng([self.seed, epoch])
        self._windows = {size: self._shuffled_windows(size, random) for size in self.buckets}
        firsts = {size: np.arange(0, count, self.batch_sizes[size]) for size, count in self.counts.items()}
        batches = np.concatenate([np.stack([np.full_like(at, size), at], 1) for size, at in firsts.items()])
        self._batches = batches[random.permutation(len(batches))]
        self._epoch = epoch

    def _shuffled_windows(self, size: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        window = self.shape.samples
        members = random.permutation(self.buckets[size])
        spans = self.lengths[members].clip(min=window)
        ends = spans.cumsum()
        points = np.arange(self.counts[size]) * window
        points += random.integers(ends[-1] - points[-1])
        hit = np.searchsorted(ends, points, side="right")
        offsets = (points - ends[hit] + spans[hit] - window // 2).clip(0, spans[hit] - window)
        rows = members[hit]

        order = random.permutation(len(rows))
        if self.together > 1:
            order = order[np.argsort(self.speakers[rows[order]], kind="stable")]
            runs = order[: len(order) // self.together * self.together].reshape(-1, self.together)
            runs[:] = runs[random.permutation(len(runs))]
        return rows[order], offsets[order]
