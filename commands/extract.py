"""`extract`: one .npy of features per utterance."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cpc_speech.commands.shared import describe_model, open_corpus, open_model, output_path, write_summary
from cpc_speech.configs.schema import Config
from cpc_speech.data.files import atomic
from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import FRAME
from cpc_speech.model.storage import ModelFile
from cpc_speech.training.launch import own_place
from cpc_speech.validation.features import map_features

log = logging.getLogger("cpc")

NPY_HEADER_BYTES = 128


def run(config: Config) -> None:
    out, file, corpus, place = output_path(config), open_model(config), open_corpus(config), own_place()
    _claim(out, file, config.layer)
    model, table = file.learner.model, corpus.table[place.rank :: place.size]
    dim = model.dim(config.layer)
    sizes = NPY_HEADER_BYTES + 4 * dim * (table.length // FRAME)
    paths = (out / f"{name}.npy" for name in table.id)
    done = np.array(
        [path.exists() and path.stat().st_size == size for path, size in zip(paths, sizes, strict=True)], bool
    )
    todo = table[~done]

    def write(row: int, blocks: Iterator[np.ndarray]) -> None:
        shape = int(todo.end[row] - todo.start[row]) // FRAME, dim
        # Not synced: a file that a power cut shortens has the wrong size, and is made again.
        with atomic(out / f"{todo.id[row]}.npy", sync=False) as npy:
            np.lib.format.write_array_header_1_0(
                npy, {"descr": "<f4", "fortran_order": False, "shape": shape}
            )
            for block in blocks:
                npy.write(block.data)

    written = sum(1 for _ in map_features(write, model, config.layer, todo, corpus.bad_files))
    log.info("Wrote %d files of [frames, %d] to %s; %d were there already.", written, dim, out, done.sum())


def _claim(out: Path, file: ModelFile, layer: str) -> None:
    """A folder holds one model's features. `features.json` says whose."""
    out.mkdir(parents=True, exist_ok=True)
    has_features, label = any(out.glob("*.npy")), out / "features.json"
    try:
        owner = json.loads(label.read_bytes())
    except (FileNotFoundError, ValueError):
        owner = {}
    if (owner.get("sha256"), owner.get("layer")) != (file.digest, layer):
        if has_features:
            raise InputError(
                f"{out} holds features of another model or layer: choose another out, or empty it"
            )
        write_summary(label.name, describe_model(file) | {"layer": layer}, out)
