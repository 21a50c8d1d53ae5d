"""Checkpoints: one self-contained file each, `checkpoints/step-<n>.pt`."""

import logging
import math
import pickle
import re
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from cpc_speech.data.files import atomic
from cpc_speech.model.errors import InputError
from cpc_speech.model.storage import FORMAT_VERSION, check_version

log = logging.getLogger("cpc")

Checkpoint = dict[str, Any]
DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    pickle.UnpicklingError,
    RuntimeError,
    EOFError,
    KeyError,
    ValueError,
)


def _newest_first(run: Path, last_step: float = math.inf) -> list[Path]:
    names = (re.fullmatch(r"step-(\d+)\.pt", path.name) for path in (run / "checkpoints").glob("*"))
    steps = sorted((int(match[1]) for match in names if match), reverse=True)
    return [run / "checkpoints" / f"step-{step}.pt" for step in steps if step <= last_step]


def save_checkpoint(run: Path, step: int, checkpoint: Checkpoint, keep: int | None) -> Path:
    path = run / "checkpoints" / f"step-{step}.pt"
    path.parent.mkdir(exist_ok=True)
    with atomic(path) as file:
        try:
            torch.save(checkpoint | {"format_version": FORMAT_VERSION}, file)
        except RuntimeError as error:  # which hides the cause, such as a full disk
            raise (error.__context__ or error) from None
    for old in _newest_first(run)[keep:] if keep else []:
        old.unlink()
    return path


def _read(path: Path) -> Checkpoint | None:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load checks no checksums
                raise zipfile.BadZipFile
        checkpoint = torch.load(path, "cpu", weights_only=True)
        version = checkpoint["format_version"]
    except DAMAGE:
        log.warning("%s is damaged: trying the checkpoint before it.", path)
        return None
    check_version(version, path)
    return checkpoint


def load_checkpoint(lineage: Iterable[tuple[Path, float]], epoch: int | None) -> Checkpoint | None:
    """The newest whole checkpoint of a run or else its ancestors, or the one that ended `epoch`."""
    paths = [path for run, last_step in lineage for path in _newest_first(run, last_step)]
    epochs = set()
    for path in paths:
        if checkpoint := _read(path):
            if epoch in (None, checkpoint["ends_epoch"]):
                log.info("Resuming from %s", path)
                return checkpoint
            epochs.add(checkpoint["ends_epoch"])
    if epoch:
        kept = ", ".join(map(str, sorted(epochs - {0}))) or "none"
        raise InputError(
            f"start_epoch={epoch}: no checkpoint ends that epoch (kept: {kept}). See keep_checkpoints"
        )
    if paths:
        raise InputError(f"every checkpoint in {paths[0].parent} is damaged")
    log.info("The run stopped before its first checkpoint: starting again from step 0.")
    return None
