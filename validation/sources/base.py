"""The seam between features and what judges them: a whole corpus's frames, in bounded memory."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cached_property
from itertools import chain
from typing import Any, Self, TypeVar

import numpy as np
import torch
from tqdm import tqdm

from cpc_speech.data.corpus import BadFiles
from cpc_speech.data.table import Table
from cpc_speech.model.audio import AudioError
from cpc_speech.model.errors import InputError
from cpc_speech.model.features import BatchStream, Extractor
from cpc_speech.model.settings import FRAME, FRAMES_PER_SECOND, SAMPLE_RATE, Layer
from cpc_speech.model.storage import ModelFile
from cpc_speech.validation.threads import side_by_side, torch_threads

Result = TypeVar("Result")
Use = Callable[[int, Iterator[np.ndarray]], Result]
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


def _progress(table: Table) -> tqdm:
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
        with _progress(table) as bar:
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

        with _progress(table) as bar, side_by_side(self.extractor, compute, batches) as computed:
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
