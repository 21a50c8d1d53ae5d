"""Making sure, before the work begins, that a folder can be written and that no one else is writing it."""

import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from cpc_speech.model.errors import InputError


def check_writable(folder: Path, name: str) -> None:
    """Creates nothing."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise InputError(f"{name} {existing} is a file, not a folder")
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise InputError(f"{name} {folder} cannot be written ({error.strerror})") from None


@contextmanager
def exclusive(path: Path, refusal: str) -> Iterator[None]:
    """The system frees the lock however the process ends."""
    try:
        lock = FileLock(path).acquire(blocking=False)
    except Timeout:
        raise InputError(refusal) from None
    with lock:
        yield


def writing_to(out: Path, rank: int = 0) -> AbstractContextManager[None]:
    """Hold a command's output folder. Each rank of one command has a lock of its own."""
    check_writable(out, "out")
    return exclusive(out / f".lock-{rank}", f"another command is writing to {out}")
