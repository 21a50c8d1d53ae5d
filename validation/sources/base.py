"""The seam between features and what judges them: a whole corpus's frames, in bounded memory."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np
import torch
from tqdm import tqdm

from cpc_speech.data.corpus import BadFiles
from cpc_speech.data.parallel import read_ahead
from cpc_speech.data.table import Table
from cpc_speech.model.audio import AudioError
from cpc_speech.model.errors import InputError
from cpc_speech.model.features import BatchStream, Extractor, evaluating
from cpc_speech.model.settings import FRAME, FRAMES_PER_SECOND, SAMPLE_RATE, Layer
from cpc_speech.model.storage import ModelFile

Result = TypeVar("Result")
Use = Callable[[int, Iterator[np.ndarray]], Result]
PIECE = 40 * SAMPLE_RATE  # longer utterances are streamed, in pieces of this length
BATCH_SAMPLES = 320 * SAMPLE_RATE
BATCH_ROWS = 64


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
        return (self._in_batches if self.extractor.streams else self._one_by_one)(use, table, bad_files)

    def _one_by_one(
        self, use: Use[Result], table: Table, bad_files: BadFiles
    ) -> Iterator[tuple[int, Result]]:
        """An utterance's operations are too small to share out, so each thread takes whole ones."""
        lengths, threads = table.length, torch.get_num_threads()

        def blocks(row: int) -> Iterator[np.ndarray]:
            return self.extractor.pieces(
                lambda a, b: table.read(row, a, b - a), int(lengths[row]), self.layer
            )

        def compute(row: int) -> Iterator[np.ndarray] | AudioError:
            torch.set_num_threads(1)
            try:
                return blocks(row) if lengths[row] > PIECE else iter([*blocks(row)])
            except AudioError as error:
                return error

        with _progress(table) as bar, evaluating(self.extractor), ExitStack() as restore:
            restore.callback(torch.set_num_threads, threads)
            for row, found in enumerate(
                restore.enter_context(closing(read_ahead(compute, range(len(table)), threads)))
            ):
                try:
                    if isinstance(found, AudioError):
                        raise found
                    yield row, use(row, found)
                except AudioError as error:
                    bad_files.add({table.file[row]: error.reason})
                bar.update()

    def _in_batches(
        self, use: Use[Result], table: Table, bad_files: BadFiles
    ) -> Iterator[tuple[int, Result]]:
        extractor, layer, lengths = self.extractor, self.layer, table.length

        def read(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray | None, dict[int, str]]:
            if lengths[rows[0]] > PIECE:
                return rows, None, {}
            audio, faults = np.zeros((len(rows), lengths[rows[0]]), np.float32), {}
            for samples, row in zip(audio, rows, strict=True):
                try:
                    samples[: lengths[row]] = table.read(row)
                except AudioError as error:
                    faults[row] = error.reason
            return rows, audio, faults

        def streamed(row: int) -> Iterator[np.ndarray]:
            stream = BatchStream(extractor, layer)
            for offset in range(0, lengths[row], PIECE):
                yield stream.push(table.read(row, offset, PIECE)[None], last=offset + PIECE >= lengths[row])[
                    0
                ]

        with _progress(table) as bar:
            for rows, audio, faults in read_ahead(read, _batches(lengths), threads=2):
                whole = (
                    None if audio is None else BatchStream(extractor, layer, len(rows)).push(audio, last=True)
                )
                for at, row in enumerate(rows.tolist()):
                    if row not in faults:
                        blocks = (
                            streamed(row) if whole is None else iter([whole[at, : lengths[row] // FRAME]])
                        )
                        try:
                            yield row, use(row, blocks)
                        except AudioError as error:
                            faults[row] = error.reason
                bad_files.add({table.file[row]: reason for row, reason in faults.items()})
                bar.update(len(rows))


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
