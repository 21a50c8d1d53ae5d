"""Reading users' text files, and writing files that are either whole or absent."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from cpc_speech.model.errors import InputError


def read_lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as lines:
            yield from lines
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None


def read_fields(path: Path, maxsplit: int = -1) -> Iterator[tuple[str, list[str]]]:
    """Yield the place and the whitespace-separated fields of each line that is not blank."""
    for number, line in enumerate(read_lines(path), 1):
        if fields := line.strip().split(maxsplit=maxsplit):
            yield f"{path}, line {number}", fields


def _open_nameless(folder: Path) -> BinaryIO | None:
    """A file with no name yet leaves nothing behind after kill -9. Not every system has them."""
    with suppress(AttributeError, OSError):
        return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


@contextmanager
def atomic(path: Path, sync: bool = True) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` once it is complete."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    nameless = _open_nameless(path.parent)
    try:
        with nameless or temporary.open("wb") as file:
            yield file
            file.flush()
            if sync:
                os.fsync(file.fileno())
            if nameless:
                # Any src_dir_fd makes Python call linkat, which can follow the link in /proc.
                os.link(f"/proc/self/fd/{file.fileno()}", temporary, src_dir_fd=file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    with atomic(path) as file:
        file.write(content)
