"""A feature source's frames for a whole corpus: computed once, reduced to their principal axes, and kept."""

import hashlib
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cpc_speech.data.corpus import BadFiles
from cpc_speech.data.system.files import atomic
from cpc_speech.data.table import Table
from cpc_speech.model.errors import InputError
from cpc_speech.model.networks.frozen import on_axes
from cpc_speech.model.settings import FRAME, SAMPLE_RATE
from cpc_speech.validation.sources.base import FeatureSource

log = logging.getLogger("cpc")

AXES_SAMPLES = 5 * 60 * SAMPLE_RATE  # the audio that the axes are fitted on
STORED = np.dtype("<f2")


class TeacherCache:
    """One file per utterance, with a frame of unit length per `hop` samples.

    The folder depends on the teacher and the corpus alone, so ranks, seeds and later runs share it.
    """

    def __init__(
        self, source: FeatureSource, corpus: Table, hop: int, axes: int, cache: Path, bad_files: BadFiles
    ) -> None:
        self.source = source
        self.corpus = corpus
        self.bad_files = bad_files
        self.hop = hop
        self.dim = min(axes, source.dim)
        by_key = corpus[np.argsort(corpus.keys())]  # an order that is random, and always the same
        self.sample = by_key[: np.searchsorted(by_key.length.cumsum(), AXES_SAMPLES) + 1]
        facts = [
            source.identity["sha256"],
            source.identity["layer"],
            hop,
            self.dim,
            self.sample.keys().tolist(),
        ]
        self.folder = cache / "teachers" / hashlib.sha256(repr(facts).encode()).hexdigest()[:32]

    def fill(self) -> None:
        """Compute what is not there yet."""
        table = self.corpus
        stored = self.frames_of(table)
        is_missing = ~stored.is_whole
        if not is_missing.any():
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        self._check_room(int(stored.sizes[is_missing].sum()), table[is_missing])
        mean, axes = self.principal_axes()
        rows = np.flatnonzero(is_missing)

        def write(number: int, blocks: Iterator[np.ndarray]) -> None:
            # Not synced: a file that a power cut shortens has the wrong size, and is made again.
            with atomic(stored.path(rows[number]), sync=False) as file:
                for frames in self._positions(blocks):
                    file.write(on_axes(frames, mean, axes).numpy().astype(STORED).tobytes())

        for _ in self.source.map(write, table[is_missing], self.bad_files):
            pass

    def frames_of(self, table: Table) -> "StoredFrames":
        """For utterances of the corpus, or the parts of them that the held-out split has left."""
        rows = {name: row for row, name in enumerate(zip(self.corpus.id, self.corpus.digest, strict=True))}
        wholes = self.corpus[[rows[name] for name in zip(table.id, table.digest, strict=True)]]
        return StoredFrames(self.folder, wholes, table.start - wholes.start, self.hop, self.dim)

    def _check_room(self, needed: int, table: Table) -> None:
        free = shutil.disk_usage(self.folder).free
        amount = f"{needed / 1e6:,.1f} MB in {self.folder}"
        if needed > free:
            raise InputError(
                f"the frames of {self.source.title} need {amount}, where {free / 1e6:,.1f} MB is free. "
                "Set data.cache_dir to another folder or, for a teacher, lower distil.axes"
            )
        log.info("Computing the frames of %s once, for %s: %s", self.source.title, table.describe(), amount)

    def _positions(self, blocks: Iterator[np.ndarray]) -> Iterator[Tensor]:
        """Of the frames at 100 a second, the one in the middle of each whole position."""
        stride = self.hop // FRAME
        waiting = np.zeros((0, self.source.dim), np.float32)
        for block in blocks:
            frames = np.concatenate([waiting, block]) if len(waiting) else block
            whole = len(frames) // stride * stride
            waiting = frames[whole:]
            yield torch.from_numpy(frames[stride // 2 : whole : stride])

    def principal_axes(self) -> tuple[Tensor, Tensor]:
        """The frames' mean, and `[source.dim, dim]`."""
        path = self.folder / "axes.pt"
        if not path.exists():
            frames: list[Tensor] = []
            for _, found in self.source.map(
                lambda _, b: list(self._positions(b)), self.sample, self.bad_files
            ):
                frames += found
            sample = torch.cat(frames)
            _, directions = torch.linalg.eigh(torch.atleast_2d(sample.T.cov(correction=0)).double())
            with atomic(path) as file:
                torch.save((sample.mean(0), directions.flip(1)[:, : self.dim].float()), file)
        return torch.load(path, weights_only=True)


class StoredFrames:
    """Reads one table's files. It holds no model, so that loader workers can take it."""

    def __init__(self, folder: Path, wholes: Table, starts: np.ndarray, hop: int, dim: int) -> None:
        self.folder = folder
        self.keys = wholes.keys()
        self.starts = starts  # of each row, within its whole utterance
        self.hop = hop
        self.dim = dim
        self.sizes = wholes.length // hop * dim * STORED.itemsize
        paths = map(self.path, range(len(wholes)))
        self.is_whole = self.sizes == [path.stat().st_size if path.exists() else -1 for path in paths]

    def path(self, row: int) -> Path:
        return self.folder / f"{int(self.keys[row]) % 2**64:016x}.f16"

    def __call__(self, row: int, offset: int, samples: int) -> Tensor:
        """The frames of a window, `[samples // hop, dim]`. They are zero past the utterance's end."""
        frames = np.zeros((samples // self.hop, self.dim), STORED)
        if self.is_whole[row]:  # a bad audio file has none
            with open(self.path(row), "rb") as file:
                first = round((self.starts[row] + offset) / self.hop)  # a held-out end starts anywhere
                file.seek(first * self.dim * STORED.itemsize)
                file.readinto(frames.data)
        return torch.from_numpy(frames)
