"""All that a run needs to go on, in one self-contained file: `checkpoints/step-<n>.pt`.

There is no random state, since every draw follows from the seed and the data position.
"""

import logging
import math
import pickle
import re
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from cpc_speech.data.system.files import atomic
from cpc_speech.model.errors import InputError
from cpc_speech.model.migrations import upgrade_checkpoint
from cpc_speech.model.objectives.base import Totals
from cpc_speech.model.storage import FORMAT_VERSION, check_version
from cpc_speech.tracking.curves import Curves
from cpc_speech.training.loop.schedule import Mark, Progress

log = logging.getLogger("cpc")

DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    pickle.UnpicklingError,
    RuntimeError,
    EOFError,
    KeyError,
    ValueError,
)


def as_tensor(content: bytes) -> Tensor:
    """A checkpoint holds bytes as a tensor, which loads without pickle's help."""
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


@dataclass(frozen=True)
class Best:
    value: float
    step: int
    metrics: dict[str, float]
    model: Tensor  # the bytes of its model file
    stage_began: int  # the step at which its stage began
    objective: str  # the kind of stage that its losses are of


@dataclass
class TrainingState:
    config: dict[str, Any]
    fingerprints: dict[str, str]  # of the training and held-out audio
    seen: Tensor  # keys of the utterances that the weights were trained on
    batch_sizes: dict[int, int]  # of the present stage, by the windows' padded length
    progress: Progress = field(default_factory=Progress)
    model: Tensor | None = None  # the bytes of a model file, with the parts that earlier stages trained
    latest: Tensor | None = None  # the same with the present stage's part, filled in for saving
    ends_epoch: int = 0  # the epoch that the latest step completed, if any
    stepper: dict[str, Any] = field(default_factory=dict)  # weights and optimiser, filled in for saving
    totals: Totals = field(default_factory=dict)  # since the last report, like `step_losses`
    step_losses: dict[int, float] = field(default_factory=dict)
    bad_files: dict[str, str] = field(default_factory=dict)
    validated: int = -1  # the step of the latest validation, which gave `metrics`
    metrics: dict[str, float] = field(default_factory=dict)
    best: Best | None = None
    curves: Curves = field(default_factory=Curves)
    sources: dict[str, str] = field(default_factory=dict)  # digests of the files of a user's classes
    legacy_corpus: bool = False  # the run began in format 1 or 2, and reads its corpora as it did then

    def save(self, run: Path, keep: int | None) -> None:
        path = run / "checkpoints" / f"step-{self.progress.step}.pt"
        path.parent.mkdir(exist_ok=True)
        plain = {
            "progress": asdict(self.progress),
            "best": self.best and vars(self.best),
            "curves": self.curves.to_json(),
            "format_version": FORMAT_VERSION,
        }
        with atomic(path) as file:
            try:
                torch.save(vars(self) | plain, file)
            except RuntimeError as error:  # which hides the cause, such as a full disk
                raise (error.__context__ or error) from None
        for old in _newest_first(run)[keep:] if keep else []:
            old.unlink()

    @classmethod
    def read(cls, path: Path) -> Self | None:
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():  # torch.load checks no checksums
                    raise zipfile.BadZipFile
            stored = torch.load(path, "cpu", weights_only=True)
            version = stored.pop("format_version")
        except DAMAGE:
            log.warning("%s is damaged: trying the checkpoint before it.", path)
            return None
        check_version(version, path)
        upgrade_checkpoint(stored, version)
        progress = stored["progress"]
        stored["progress"] = Progress(**progress | {"began": Mark(**progress["began"])})
        stored["curves"] = Curves(stored["curves"])
        stored["best"] = stored["best"] and Best(**stored["best"])
        return cls(**stored | {"latest": None})

    @classmethod
    def restore(cls, lineage: Iterable[tuple[Path, float]], epoch: int | None) -> Self | None:
        """The newest whole checkpoint of a run or else its ancestors, or the one that ended `epoch`."""
        paths = [path for run, last_step in lineage for path in _newest_first(run, last_step)]
        epochs = set()
        for path in paths:
            if state := cls.read(path):
                if epoch in (None, state.ends_epoch):
                    log.info("Resuming from %s", path)
                    return state
                epochs.add(state.ends_epoch)
        if epoch:
            kept = ", ".join(map(str, sorted(epochs - {0}))) or "none"
            raise InputError(
                f"start_epoch={epoch}: no checkpoint ends that epoch (kept: {kept}). See keep_checkpoints"
            )
        if paths:
            raise InputError(f"every checkpoint in {paths[0].parent} is damaged")
        log.info("The run stopped before its first checkpoint: starting again from step 0.")
        return None


def _newest_first(run: Path, last_step: float = math.inf) -> list[Path]:
    names = (re.fullmatch(r"step-(\d+)\.pt", path.name) for path in (run / "checkpoints").glob("*"))
    steps = sorted((int(match[1]) for match in names if match), reverse=True)
    return [run / "checkpoints" / f"step-{step}.pt" for step in steps if step <= last_step]
