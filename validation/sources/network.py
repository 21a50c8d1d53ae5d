"""A layer of one of our own networks as a feature source."""

from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain
from typing import Self

import numpy as np
import torch

from cpc_speech.data.corpus import BadFiles
from cpc_speech.data.table import Table
from cpc_speech.model.audio import AudioError
from cpc_speech.model.errors import InputError
from cpc_speech.model.features import BatchStream, Extractor
from cpc_speech.model.settings import FRAME, SAMPLE_RATE, Layer
from cpc_speech.model.storage import ModelFile
from cpc_speech.validation.sources.base import FeatureSource, Result, Use, progress_bar
from cpc_speech.validation.threads import side_by_side, torch_threads

Found = dict[int, np.ndarray | AudioError | None]  # by row; None is too long to hold
PIECE = 40 * SAMPLE_RATE  # longer utterances are streamed, in pieces of this length
BATCH_SAMPLES, BATCH_ROWS = 120 * SAMPLE_RATE, 32


def _batches(lengths: np.ndarray) -> Iterator[np.ndarray]:
    """Rows of similar length, longest first."""
    order, at = np.argsort(-lengths, kind="stable"), 0
    while at < len(order):
        longest = max(1, lengths[order[at]])
        size = 1 if longest > PIECE else min(BATCH_ROWS, BATCH_SAMPLES // longest)
        yield order[at : at + size]
        at += size


class NetworkSource(FeatureSource):
    """One layer of a network. Utterances go through it in batches, and long ones in pieces."""

    def __init__(self, model: Extractor | ModelFile, layer: Layer = None) -> None:
        self.extractor = model.model if isinstance(model, ModelFile) else model
        self.layer = self.extractor.layer_named(layer)
        self.dim = self.extractor.dim(layer)
        if isinstance(model, ModelFile):
            if not model.model.is_trained(self.layer):
                raise InputError(
                    f"{model.path} has not trained its layer {self.layer}: use layer=context, or resume"
                )
            self.seen, settings = model.seen, model.model.settings.model_dump()
            self.identity = {"file": str(model.path), "step": model.step, "sha256": model.digest}
            self.identity |= {"layer": self.layer, "settings": settings}

    def at(self, layer: str) -> Self:
        """Another layer of the same network."""
        other = type(self)(self.extractor, layer)
        other.seen, other.identity = self.seen, self.identity | {"layer": self.identity["layer"] and layer}
        return other

    def features(self, audio: np.ndarray) -> np.ndarray:
        return self.extractor.features(audio, layer=self.layer)

    def map(self, use: Use[Result], table: Table, bad_files: BadFiles) -> Iterator[tuple[int, Result]]:
        lengths, threads = table.length, torch.get_num_threads()
        batches = list(_batches(lengths) if self.extractor.streams else np.arange(len(table))[:, None])

        def compute(rows: np.ndarray) -> Found:
            return self._short(table, rows.tolist()) if lengths[rows[0]] <= PIECE else {int(rows[0]): None}

        with progress_bar(table) as bar, side_by_side(self.extractor, compute, batches) as computed:
            for row, found in chain.from_iterable(batch.items() for batch in computed):
                try:
                    if isinstance(found, AudioError):
                        raise found
                    with torch_threads(threads) if found is None else nullcontext():
                        result = use(row, self._long(table, row) if found is None else iter([found]))
                    yield row, result
                except AudioError as error:
                    bad_files.add({table.file[row]: error.reason})
                bar.update()

    def _short(self, table: Table, rows: list[int]) -> Found:
        lengths, found = table.end[rows] - table.start[rows], Found()
        audio = np.zeros((len(rows), lengths[0]), np.float32)
        for samples, row, length in zip(audio, rows, lengths, strict=True):
            try:
                samples[:length] = table.read(row)
            except AudioError as error:
                found[row] = error
        frames = self.extractor.whole(audio, self.layer)
        return {row: x[: n // FRAME] for row, x, n in zip(rows, frames, lengths, strict=True)} | found

    def _long(self, table: Table, row: int) -> Iterator[np.ndarray]:
        samples = int(table.end[row] - table.start[row])
        if not self.extractor.streams:
            yield from self.extractor.pieces(lambda a, b: table.read(row, a, b - a), samples, self.layer)
            return
        stream = BatchStream(self.extractor, self.layer)
        for offset in range(0, samples, PIECE):
            yield stream.push(table.read(row, offset, PIECE)[None], last=offset + PIECE >= samples)[0]
