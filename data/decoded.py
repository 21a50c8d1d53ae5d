"""A corpus decoded once into a memory-mapped file, for formats too slow to feed a GPU."""

import hashlib
import logging
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from tqdm import tqdm

from cpc_speech.data.files import atomic
from cpc_speech.data.table import Table
from cpc_speech.model.audio import AudioError, read_audio
from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import SAMPLE_RATE

log = logging.getLogger("cpc")

PIECE = 60 * SAMPLE_RATE
Task = TypeVar("Task")
Result = TypeVar("Result")


def read_ahead(read: Callable[[Task], Result], tasks: Iterable[Task], threads: int) -> Iterator[Result]:
    """Like `map`, in threads, holding only a few results at a time."""
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Result]] = deque()
        for task in tasks:
            pending.append(pool.submit(read, task))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def decode_all(table: Table) -> Iterator[tuple[int, int, np.ndarray | AudioError]]:
    """Yield the row, the length and the samples (or the fault) of every piece of the table, in order."""

    def decode(piece: tuple[int, int]) -> tuple[int, int, np.ndarray | AudioError]:
        row, start = piece
        end = min(start + PIECE, int(table.end[row]))
        try:
            return row, end - start, read_audio(table.file[row], start, end)
        except AudioError as error:
            return row, end - start, error

    pieces = ((row, at) for row in range(len(table)) for at in range(table.start[row], table.end[row], PIECE))
    with tqdm(total=len(table), desc="Decoding", unit="utterance", delay=1, disable=None, leave=False) as bar:
        for piece in read_ahead(decode, pieces, os.cpu_count() or 1):
            bar.update(piece[0] - bar.n)
            yield piece


class DecodedAudio:
    """The file holds every utterance as float32, then one byte per utterance: whether it decoded."""

    def __init__(self, table: Table, cache: Path) -> None:
        key = hashlib.sha256(np.stack([table.stamp, table.start, table.end]).tobytes()).hexdigest()
        self.path = cache / "decoded" / f"{key[:24]}.f32"
        self.first = table.length.cumsum() - table.length
        self.total = int(table.length.sum())
        if not self.path.exists():
            self._build(table)
        self.holds = np.fromfile(self.path, np.bool_, offset=4 * self.total)

    def _build(self, table: Table) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        size = f"{4 * self.total / 1e9:.1f} GB in {self.path.parent}"
        if 4 * self.total > shutil.disk_usage(self.path.parent).free:
            raise InputError(f"data.decode_once needs {size}, more than is free. Set data.cache_dir")
        log.info("Decoding the corpus once: %s", size)
        holds = np.ones(len(table), np.bool_)
        with atomic(self.path) as file:
            for row, length, audio in decode_all(table):
                if isinstance(audio, AudioError):
                    holds[row], audio = False, np.zeros(length, np.float32)
                file.write(audio.tobytes())
            file.write(holds.tobytes())

    @cached_property
    def samples(self) -> np.ndarray:
        return np.asarray(np.memmap(self.path, np.float32, "r", shape=self.total))

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker maps the file itself instead of being sent a copy."""
        return {name: value for name, value in vars(self).items() if name != "samples"}

    def read(self, row: int, offset: int, length: int) -> np.ndarray:
        start = self.first[row] + offset
        return self.samples[start : start + length]
