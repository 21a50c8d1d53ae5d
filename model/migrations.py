"""Everything that exists only so that runs and model files of older formats still work.

Reading a corpus imports this module, so importing it must not import torch.
"""

import hashlib
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from .audio import Flaw, read_header


def upgrade_checkpoint(stored: dict[str, Any], version: int) -> None:
    """Bring the contents of a checkpoint to the present format, in place."""
    if version == 1:
        _upgrade_format_1(stored)
    if version <= 2:
        stored["legacy_corpus"] = True


def _upgrade_format_1(stored: dict[str, Any]) -> None:
    """It had other names, InfoNCE's sums side by side, and perhaps the untrained model as its best."""
    from .objectives.infonce import name_sums  # imports torch

    stored["metrics"] = stored.pop("figures")
    if stored["totals"] is None:
        stored["totals"] = {}
    else:
        parts = stored["totals"].split(stored["config"]["loss"]["steps"], 1)
        stored["totals"] = name_sums(dict(zip(("main", "voice"), parts, strict=False)))
    if best := stored["best"]:
        best["metrics"] = best.pop("figures")
        stored["best"] = best if best["step"] else None


def legacy_digests(files: Iterable[str]) -> np.ndarray:
    """What formats 1 and 2 knew each file by. Their fingerprints and `seen` keys are made from these."""
    paths = list(files)
    digests = {path: _legacy_digest(path) for path in dict.fromkeys(paths)}
    return np.array([digests[path] for path in paths], np.int64)


def _legacy_digest(file: str) -> int:
    """A hash of the file's stem, its size and 256 bytes from its middle."""
    name = file.rpartition("/")[2]
    stem = name.rpartition(".")[0] or name
    try:
        with open(file, "rb", buffering=0) as content:
            size = content.seek(0, os.SEEK_END)
            content.seek(size // 2)
            middle = content.read(256)
    except OSError:
        return 0  # the file is reported when its audio is read
    digest = hashlib.blake2b(f"{stem} {size} {middle.hex()}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def legacy_is_usable(file: str, flaw: Flaw) -> bool:
    """Whether runs of formats 1 and 2 trained on a file with this flaw.

    They skipped an uncompressed file that lacks its very end, and noticed no other flaw.
    """
    is_compressed = read_header(file) is None
    return flaw != Flaw.END_MISSING or is_compressed
