"""Features that another program wrote: one .npy or .pt per utterance id, at any depth of a folder."""

from pathlib import Path

import numpy as np
import torch

from cpc_speech.data.table import Table, hash_texts
from cpc_speech.model.errors import InputError
from cpc_speech.validation.sources.base import FeatureSource


class StoredFeatures(FeatureSource):
    def __init__(self, folder: str | Path, table: Table, frame_rate: float = 100) -> None:
        self.frame_rate = frame_rate
        self.files = _find_files(Path(folder), set(table.id))
        stamps = " ".join(f"{path} {path.stat().st_mtime_ns}" for path in self.files.values())
        digest = f"{hash_texts([stamps])[0]} {frame_rate}"
        self.identity = {"name": str(folder), "sha256": digest, "layer": None, "stored": True}
        longest = int(table.length.argmax())  # where a wrong frame rate shows most
        self.dim = self.read(table, longest).shape[1]

    def read(self, table: Table, row: int) -> np.ndarray:
        path = self.files[table.id[row]]
        frames = _load(path)
        if frames.ndim == 3 and len(frames) == 1:  # a batch of one
            frames = frames[0]
        self.check_shape(frames, int(table.end[row] - table.start[row]), str(path))
        return frames


def _find_files(folder: Path, ids: set[str]) -> dict[str, Path]:
    if not folder.is_dir():
        raise InputError(f"features {folder} is not a folder")
    files: dict[str, Path] = {}
    for path in sorted(folder.rglob("*")):
        if path.suffix.lower() not in (".npy", ".pt") or path.stem not in ids:
            continue
        if path.stem in files:
            raise InputError(f"{files[path.stem]} and {path} are both features of {path.stem}")
        files[path.stem] = path
    if missing := ids - files.keys():
        raise InputError(
            f"{folder} has no .npy or .pt for {len(missing):,} utterances, such as {min(missing)}"
        )
    return files


def _load(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        try:
            if path.suffix.lower() == ".npy":
                return np.load(file).astype(np.float32, casting="same_kind", copy=False)
            return torch.load(file, "cpu", weights_only=True).detach().float().numpy()
        except Exception:  # a damaged file raises errors of many classes
            raise InputError(f"{path} is damaged, or holds something other than one array") from None
