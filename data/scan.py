"""The length, rate and content hash of every file, cached until its size or modification time changes."""

import hashlib
import logging
import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cpc_speech.data.decoded import Access, DecodedFile, decode
from cpc_speech.data.system.files import atomic
from cpc_speech.data.system.parallel import on_all_cores
from cpc_speech.data.table import hash_texts
from cpc_speech.model.audio import (
    FLAW_REASONS,
    MIXED,
    AudioError,
    Decoder,
    Flaw,
    Header,
    can_seek,
    find_flaw,
    read_header,
)
from cpc_speech.model.settings import SAMPLE_RATE

log = logging.getLogger("cpc")

VERSION = 3  # in the cache file's name, so that releases can share a cache folder
FILES_PER_TASK = 256
LONG = 60 * SAMPLE_RATE  # too long to decode from the start for every window
COLUMNS = LENGTH, RATE, CHANNELS, ACCESS, DIGEST, FLAW = range(6)
CACHE_DAMAGE = OSError, EOFError, ValueError, KeyError, NotImplementedError, zipfile.BadZipFile

FlawPolicy = Callable[[str, Flaw], bool]  # whether a file with that flaw is used


class Headers(NamedTuple):
    """The scan's findings, with one element for each file that was listed."""

    length: np.ndarray  # at the model's rate
    rate: np.ndarray  # 0 for a bad file
    channels: np.ndarray
    access: np.ndarray
    digest: np.ndarray
    stamp: np.ndarray
    problems: dict[str, str]  # what is wrong with each bad file
    end_missing: list[str]  # the files that are used although they lack their very end


def is_usable(file: str, flaw: Flaw) -> bool:
    return flaw == Flaw.END_MISSING


def _describe_files(files: np.ndarray) -> Iterator[str]:
    for file in files:
        try:
            status = os.stat(file)
            yield f"{file} {status.st_size} {status.st_mtime_ns}"
        except (OSError, ValueError):
            yield file


def _content_digest(file: str) -> int:
    """A hash of every byte. The name is no part of it, so a renamed copy is the same audio."""
    with open(file, "rb", buffering=0) as content:
        digest = hashlib.file_digest(content, "sha256").digest()
    return int.from_bytes(digest[:8], "little", signed=True)


def _read_header(file: str) -> tuple[int, ...] | str:
    """A row of the scan, or what is wrong. A compressed file's length is still to be found."""
    try:
        header = read_header(file)
        access = Access.EXACT if header else Access.COMPRESSED
        length, rate, channels = header or (0, 0, 0)
        return length, rate, channels, access, _content_digest(file), find_flaw(file)
    except AudioError as error:
        return error.reason
    except OSError as error:
        return f"unreadable ({error.strerror})"


def _measure(file: str) -> Header | str:
    decoder = Decoder(file)
    try:
        for _ in decoder.pieces():
            pass
    except AudioError as error:
        return error.reason
    return decoder.header


def _read_files(
    files: np.ndarray, stamps: np.ndarray, decoded: Path | None
) -> tuple[np.ndarray, dict[str, str]]:
    """A row for each file, and what is wrong with the bad ones."""
    rows = np.zeros((len(files), len(COLUMNS)), np.int64)
    problems = {}
    for at, row in enumerate(on_all_cores(_read_header, files, "Scanning", FILES_PER_TASK)):
        if isinstance(row, str):
            problems[files[at]] = row
        else:
            rows[at] = row

    compressed = np.flatnonzero(rows[:, ACCESS] == Access.COMPRESSED).tolist()
    if decoded:
        results = decode([DecodedFile(decoded, files[at], int(stamps[at]), MIXED) for at in compressed])
    else:
        results = list(on_all_cores(_measure, files[compressed], "Measuring"))
    for at, header in zip(compressed, results, strict=True):
        if isinstance(header, str):
            problems[files[at]] = header
            continue
        rows[at, LENGTH : CHANNELS + 1] = header
        if header.length > LONG and can_seek(files[at], header.length):
            rows[at, ACCESS] = Access.SEEKABLE
    return rows, problems


def _load_rows(cache: Path, stamps: np.ndarray) -> np.ndarray:
    """The cached row for each stamp, or zeros."""
    rows = np.zeros((len(stamps), len(COLUMNS)), np.int64)
    with suppress(*CACHE_DAMAGE), np.load(cache) as saved:
        _, here, there = np.intersect1d(stamps, saved["stamp"], assume_unique=True, return_indices=True)
        rows[here] = saved["files"][there]
    return rows


def _save_rows(cache: Path, stamps: np.ndarray, rows: np.ndarray) -> None:
    try:
        cache.parent.mkdir(parents=True, exist_ok=True)
        with atomic(cache) as file:
            np.savez(file, stamp=stamps, files=rows)
    except OSError as error:
        log.warning("The scan could not be cached (%s). Set data.cache_dir.", error)


def scan(files: np.ndarray, cache: Path, decoded: Path | None, policy: FlawPolicy = is_usable) -> Headers:
    """Compressed files have to be decoded for their length. That audio is kept in `decoded`."""
    listed_stamps = hash_texts(_describe_files(files))
    # A file may be listed many times, once for each of its segments, and is read once.
    stamps, first_listed, row_of = np.unique(listed_stamps, return_index=True, return_inverse=True)
    rows = _load_rows(cache, stamps)

    unread = np.flatnonzero(rows[:, RATE] == 0)
    unread = unread[np.argsort(first_listed[unread])]  # in the order listed, which disks prefer
    rows[unread], problems = _read_files(files[first_listed[unread]], stamps[unread], decoded)
    if len(unread) > len(problems):
        _save_rows(cache, stamps, rows)

    end_missing = []
    flawed = np.flatnonzero((rows[:, FLAW] != Flaw.NONE) & (rows[:, RATE] > 0))
    for at in flawed[np.argsort(first_listed[flawed])]:
        file = files[first_listed[at]]
        flaw = Flaw(rows[at, FLAW])
        if not policy(file, flaw):
            problems[file] = FLAW_REASONS[flaw]
            rows[at] = 0
        elif flaw == Flaw.END_MISSING:
            end_missing.append(file)

    return Headers(
        length=rows[row_of, LENGTH],
        rate=rows[row_of, RATE].astype(np.int32),
        channels=rows[row_of, CHANNELS].astype(np.int16),
        access=rows[row_of, ACCESS].astype(np.int8),
        digest=rows[row_of, DIGEST],
        stamp=listed_stamps,
        problems=problems,
        end_missing=end_missing,
    )
