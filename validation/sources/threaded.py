"""A source whose threads each take whole utterances, which is faster than sharing out each operation."""

from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np
import torch
from torch import nn

from cpc_speech.data.corpus import BadFiles
from cpc_speech.data.table import Table
from cpc_speech.model.audio import AudioError
from cpc_speech.model.features.pieces import LONGEST_PIECE
from cpc_speech.validation.sources.base import FeatureSource, Result, Use, progress_bar
from cpc_speech.validation.threads import map_in_threads, torch_threads

# By row: its frames, what is wrong with it, or None if it is too long for its frames to be held.
Found = dict[int, np.ndarray | AudioError | None]


class ThreadedSource(FeatureSource):
    network: nn.Module
    most_workers: int | None = None  # for a network that takes much memory for each utterance

    def batches(self, table: Table) -> list[list[int]]:
        """The rows that are computed together. One that is longer than a piece stands alone."""
        return [[row] for row in range(len(table))]

    def compute(self, table: Table, rows: list[int]) -> Found:
        """Several threads call this at once."""
        (row,) = rows
        try:
            return {row: np.concatenate(list(self.frame_blocks(table, row)))}
        except AudioError as error:
            return {row: error}

    def map(self, use: Use[Result], table: Table, bad_files: BadFiles) -> Iterator[tuple[int, Result]]:
        def work(rows: list[int]) -> Found:
            is_long = table.end[rows[0]] - table.start[rows[0]] > LONGEST_PIECE
            return {rows[0]: None} if is_long else self.compute(table, rows)

        threads = torch.get_num_threads()
        with (
            progress_bar(table) as bar,
            map_in_threads(self.network, work, self.batches(table), self.most_workers) as computed,
        ):
            for row, found in (each for batch in computed for each in batch.items()):
                try:
                    if isinstance(found, AudioError):
                        raise found
                    with torch_threads(threads) if found is None else nullcontext():
                        result = use(row, self.frame_blocks(table, row) if found is None else iter([found]))
                    yield row, result
                except AudioError as error:
                    bad_files.add({table.file[row]: error.reason})
                bar.update()
