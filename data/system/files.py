"""Finding and reading users' files, and writing files that are either whole or absent."""

import gzip
import os
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from cpc_speech.model.errors import InputError


def find_files(root: Path) -> Iterator[str]:
    """Every file under `root` that is not hidden. Links are followed, each folder once."""

    def refuse(error: OSError) -> None:
        raise error

    visited = set()
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        resolved = os.path.realpath(folder)
        if resolved in visited:
            subfolders.clear()
            continue
        visited.add(resolved)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        prefix = Path(folder).as_posix()
        yield from (f"{prefix}/{name}" for name in sorted(names) if not name.startswith("."))


def read_lines(path: Path) -> Iterator[str]:
    if path.exists() and not path.is_file():  # a pipe would wait for ever
        raise InputError(f"{path} is not a regular file")
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with open_file(path, "rt", encoding="utf-8-sig") as lines:
            yield from lines
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file ({error})") from None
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
