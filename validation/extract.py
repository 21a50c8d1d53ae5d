"""One .npy of features per utterance, in a folder that never mixes models or keeps stale features."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cpc_speech.data.corpus import Corpus
from cpc_speech.data.system.files import atomic, write_atomically
from cpc_speech.data.system.locks import writing_to
from cpc_speech.data.table import Table, hash_texts
from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import FRAME
from cpc_speech.validation.sources.base import FeatureSource
from cpc_speech.validation.sources.pooling import embedding

NPY_HEADER_BYTES = 128


class Origin(NamedTuple):
    """Hashes of what a file of features was made from."""

    id: int
    path: int
    content: int
    stamp: int


# A journal of these is kept. A record is added once its file is whole, and an id's last one counts.
ORIGIN = np.dtype([(name, "<i8") for name in Origin._fields])


class Extracted(NamedTuple):
    written: int
    kept: int  # were there already


def write_features(
    source: FeatureSource,
    corpus: Corpus,
    folder: str | Path,
    dtype: str = "float32",
    pooled: bool = False,
    share: slice = slice(None),
) -> Extracted:
    """`pooled` writes one vector of unit length per utterance. `share` is this process's rows."""
    out = Path(folder)
    table = corpus.table[share]
    kind = np.dtype(dtype)
    rank = share.start or 0
    with writing_to(out, rank):
        _claim(out, source.identity | {"dtype": dtype, "pooled": pooled})
        frames = np.ones(len(table), int) if pooled else table.length // FRAME
        done = _finished(out, table, NPY_HEADER_BYTES + kind.itemsize * source.dim * frames)
        todo = table[~done]
        origins = _origins(todo)
        for name in todo.id:  # or audio that has gone bad would keep its earlier features
            (out / f"{name}.npy").unlink(missing_ok=True)

        def write(row: int, blocks: Iterator[np.ndarray]) -> None:
            shape = (source.dim,) if pooled else (int(todo.end[row] - todo.start[row]) // FRAME, source.dim)
            # Not synced: a file that a power cut shortens has the wrong size, and is made again.
            with atomic(out / f"{todo.id[row]}.npy", sync=False) as npy:
                header = {"descr": kind.str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(npy, header)
                for block in [embedding(blocks, source.title)] if pooled else blocks:
                    if kind == np.float16 and np.abs(block).max(initial=0) > np.finfo(np.float16).max:
                        raise InputError(f"the features of {todo.id[row]} are too large for float16")
                    npy.write(np.ascontiguousarray(block, kind).data)
            journal.write(origins[row].tobytes())

        with (out / f".origins-{rank}").open("ab", buffering=0) as journal:
            whole_records = journal.tell() // ORIGIN.itemsize  # a kill may have left part of one
            journal.truncate(whole_records * ORIGIN.itemsize)
            written = sum(1 for _ in source.map(write, todo, corpus.bad_files))
    return Extracted(written, int(done.sum()))


def _claim(out: Path, identity: dict[str, Any]) -> None:
    """A folder holds one model's features. `features.json` says whose."""
    label = out / "features.json"
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        owner = {"dtype": "float32", "pooled": False} | json.loads(label.read_bytes())
        if all(
            owner.get(key) == identity.get(key) for key in ("sha256", "layer", "dtype", "pooled", "precision")
        ):
            return
    if any(out.glob("*.npy")):
        raise InputError(
            f"{out} holds features of another model, layer or kind: choose another out, or empty it"
        )
    write_atomically(label, json.dumps(identity, indent=2).encode())


def _origins(table: Table) -> np.ndarray:
    columns = hash_texts(table.id), hash_texts(table.file), table.keys(), table.stamp
    return np.stack(columns, 1).view(ORIGIN)[:, 0]


def _finished(out: Path, table: Table, sizes: np.ndarray) -> np.ndarray:
    """Which utterances have features of their present audio. Edited or moved audio is done again."""
    journals = sorted(out.glob(".origins-*"), key=lambda path: path.stat().st_mtime_ns)
    records = (Origin(*record) for path in journals for record in np.fromfile(path, ORIGIN).tolist())
    recorded = {origin.id: origin for origin in records}
    done = np.zeros(len(table), bool)
    for row, record in enumerate(_origins(table).tolist()):
        now = Origin(*record)
        then = recorded.get(now.id)
        file = out / f"{table.id[row]}.npy"
        if then is None or not file.exists():
            continue
        if then.path != now.path and then.content != now.content:
            raise InputError(f"{file} holds features of other audio with the same id: choose another out")
        done[row] = then == now and file.stat().st_size == sizes[row]
    return done
