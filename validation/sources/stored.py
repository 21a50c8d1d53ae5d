"""Features that another program wrote: one .npy or .pt per utterance id, at any depth of a folder."""

import pickle
from pathlib import Path

import numpy as np
import torch

from cpc_speech.data.table import Table, hash_texts
from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import SAMPLE_RATE
from cpc_speech.validation.sources.base import FeatureSource

SLACK_SECONDS = 0.1


class StoredFeatures(FeatureSource):
    def __init__(self, folder: str | Path, table: Table, frame_rate: float = 100) -> None:
        if not Path(folder).is_dir():
            raise InputError(f"features {folder} is not a folder")
        self.frame_rate, wanted = frame_rate, set(table.id)
        self.files: dict[str, Path] = {}
        for path in sorted(Path(folder).rglob("*")):
            is_wanted = path.suffix.lower() in (".npy", ".pt") and path.stem in wanted
            if is_wanted and self.files.setdefault(path.stem, path) != path:
                raise InputError(f"{self.files[path.stem]} and {path} are both features of {path.stem}")
        if missing := wanted - set(self.files):
            raise InputError(
                f"{folder} has no .npy or .pt for {len(missing):,} utterances, such as {min(missing)}"
            )
        stamps = " ".join(f"{path} {path.stat().st_mtime_ns}" for path in self.files.values())
        self.identity = {
            "name": str(folder),
            "sha256": f"{hash_texts([stamps])[0]} {frame_rate}",
            "layer": None,
        }
        self.identity["stored"] = True
        self.dim = self.read(table, int(table.length.argmax())).shape[1]

    def read(self, table: Table, row: int) -> np.ndarray:
        path, seconds = self.files[table.id[row]], int(table.end[row] - table.start[row]) / SAMPLE_RATE
        try:
            is_numpy = path.suffix.lower() == ".npy"
            stored = (
                np.load(path) if is_numpy else torch.load(path, "cpu", weights_only=True).detach().float()
            )
            frames = np.asarray(stored, np.float32)
        except (ValueError, EOFError, RuntimeError, AttributeError, TypeError, pickle.UnpicklingError):
            raise InputError(f"{path} is damaged, or holds something other than one array") from None
        frames = frames[0] if frames.ndim == 3 and len(frames) == 1 else frames
        if (
            frames.ndim != 2
            or abs(len(frames) - seconds * self.frame_rate) > 2 + SLACK_SECONDS * self.frame_rate
        ):
            raise InputError(
                f"{path} has shape {frames.shape} for {seconds:.2f} s of audio, which is not "
                f"[frames, dim] at frame_rate={self.frame_rate:g}"
            )
        return frames
