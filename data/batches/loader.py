"""From planned windows to tensors, in this process or in workers."""

import copy
import logging
import shutil
import signal
import sys
import traceback
from collections.abc import Callable, Generator, Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from cpc_speech.configs.data import DataSettings
from cpc_speech.data.batches.plan import Windows
from cpc_speech.data.decoded import Access, decode_missing
from cpc_speech.data.table import Table
from cpc_speech.model.audio import AudioError
from cpc_speech.model.objectives.base import Inputs
from cpc_speech.model.vocabulary import PADDING

log = logging.getLogger("cpc")

SHARED_MEMORY = Path("/dev/shm")  # through which workers hand their batches over
BATCHES_PER_WORKER = 3  # two that are ready, and one that is being made

# What goes with a window, such as its labels, from its row of the table, its offset and its length.
Annotator = Callable[[int, int, int], Tensor]


class Loaded(NamedTuple):
    batch: Inputs
    problems: dict[str, str]  # what is wrong with each file that could not be read


def stack_annotations(rows: list[Tensor]) -> Tensor:
    return pad_sequence(rows, batch_first=True, padding_value=PADDING)


class WindowReader(Dataset[Loaded]):
    def __init__(self, table: Table, settings: DataSettings | None = None) -> None:
        self.table = replace(table, sheet={})
        self.length = table.length
        self.annotators: dict[str, Annotator] = {}
        # Compressed files have been decoded by the scan. `decode_once=true` adds the others.
        self.cache = settings.cache if settings and settings.decode_once else None
        self.cached = np.zeros(len(table), bool)
        if self.cache:
            exact = np.flatnonzero(table.access == Access.EXACT)
            _, first, track_of = np.unique(table.tracks()[exact], return_index=True, return_inverse=True)
            whole = decode_missing([table.decoded(row, self.cache) for row in exact[first]])
            self.cached[exact] = whole[track_of]

    def annotated_by(self, annotators: dict[str, Annotator]) -> Self:
        """A reader that also fills in these columns of `Inputs`."""
        reader = copy.copy(self)
        reader.annotators = annotators
        return reader

    def _read(self, row: int, offset: int, length: int) -> np.ndarray:
        if self.cache and self.cached[row]:
            start = int(self.table.start[row]) + offset
            return self.table.decoded(row, self.cache).read(start, start + length)
        return self.table.read(row, offset, length)

    def __getitem__(self, windows: Windows) -> Loaded:
        places = list(zip(windows.rows.tolist(), windows.offsets.tolist(), strict=True))
        audio = np.zeros((len(places), windows.samples), np.float32)
        lengths = np.minimum(self.length[windows.rows], windows.samples)
        problems = {}
        for at, (row, offset) in enumerate(places):
            length = int(lengths[at])
            try:
                audio[at, :length] = self._read(row, offset, length)
            except AudioError as error:
                problems[self.table.file[row]] = error.reason
                lengths[at] = 0
        annotations = {
            column: stack_annotations([annotate(row, offset, windows.samples) for row, offset in places])
            for column, annotate in self.annotators.items()
        }
        speakers = torch.tensor(windows.speakers)
        batch = Inputs(torch.from_numpy(audio), torch.from_numpy(lengths), speakers, **annotations)
        return Loaded(batch, problems)


def workers_that_fit(wanted: int, batch_bytes: int, processes: int) -> int:
    """`processes` on this node share the memory, of which Docker gives only 64 MB by default."""
    if not wanted or not SHARED_MEMORY.is_dir():
        return wanted
    room = shutil.disk_usage(SHARED_MEMORY).total
    per_worker = BATCHES_PER_WORKER * batch_bytes * processes
    if wanted * per_worker > room:
        log.warning(
            "%s has room for %d loader workers, not %d. They need %d MB: in Docker, set --shm-size.",
            *(SHARED_MEMORY, room // per_worker, wanted, wanted * per_worker / 1e6 + 1),
        )
    return min(wanted, room // per_worker)


def load_batches(
    reader: WindowReader, plan: Iterable[Windows], workers: int, pin: bool
) -> Generator[Loaded, None, None]:
    """Yield batches in the plan's order. Closing the generator ends the workers."""
    # Python 3.14 would start workers afresh: each would import torch and the user's program again.
    context = "fork" if workers and sys.platform == "linux" else None
    loader = DataLoader(
        reader,
        batch_size=None,
        sampler=plan,
        num_workers=workers,
        pin_memory=pin,
        multiprocessing_context=context,
    )
    if not hasattr(signal, "pthread_sigmask"):
        yield from loader
        return
    # Workers inherit the blocked signals, so one sent to the whole group lets the step finish.
    before = signal.pthread_sigmask(
        signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1}
    )
    try:
        batches = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    try:
        yield from batches
    except BaseException as error:
        # The workers end with their iterator. A traceback would keep it until exit, which relies on SIGTERM.
        traceback.clear_frames(error.__traceback__)
        raise
    finally:
        del batches
