"""The length and rate of every file, remembered until the file changes."""

import logging
import os
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cpc_speech.data.decoded import Access, DecodedFile, decode
from cpc_speech.data.entry import stem
from cpc_speech.data.files import atomic
from cpc_speech.data.parallel import on_all_cores
from cpc_speech.data.table import hash_texts
from cpc_speech.model.audio import MIXED, AudioError, Decoder, Header, can_seek, read_header
from cpc_speech.model.settings import SAMPLE_RATE

log = logging.getLogger("cpc")

VERSION = 2  # in the cache file's name, so that releases can share a cache folder
FILES_PER_TASK = 256
LONG = 60 * SAMPLE_RATE  # too long to decode from the start for every window
LENGTH, RATE, CHANNELS, ACCESS, DIGEST = range(5)


class Headers(NamedTuple):
    length: np.ndarray  # at the model's rate
    rate: np.ndarray  # 0 for a bad file
    channels: np.ndarray
    access: np.ndarray
    digest: np.ndarray
    stamp: np.ndarray
    problems: dict[str, str]


def _describe_files(files: np.ndarray) -> Iterator[str]:
    for file in files:
        try:
            status = os.stat(file)
            yield f"{file} {status.st_size} {status.st_mtime_ns}"
        except (OSError, ValueError):
            yield file


def _digest(file: str) -> int:
    """Name, size and a little of the middle: equal for copies, and unlike for namesakes."""
    with open(file, "rb", buffering=0) as content:
        size = content.seek(0, os.SEEK_END)
        content.seek(size // 2)
        return int(hash_texts([f"{stem(file)} {size} {content.read(256).hex()}"])[0])


def _read_header(file: str) -> tuple[int, ...] | str:
    """A row of the scan, or what is wrong. A compressed file's length is still to be found."""
    try:
        header = read_header(file)
        return *(header or (0, 0, 0)), Access.EXACT if header else Access.COMPRESSED, _digest(file)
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
    headers, problems = np.zeros((len(files), 5), np.int64), {}
    for at, row in enumerate(on_all_cores(_read_header, files, "Scanning", FILES_PER_TASK)):
        if isinstance(row, str):
            problems[files[at]] = row
        else:
            headers[at] = row
    compressed = np.flatnonzero(headers[:, ACCESS]).tolist()
    if decoded:
        results = decode([DecodedFile(decoded, files[at], int(stamps[at]), MIXED) for at in compressed])
    else:
        results = list(on_all_cores(_measure, files[compressed], "Measuring"))
    for at, header in zip(compressed, results, strict=True):
        if isinstance(header, str):
            problems[files[at]] = header
        else:
            headers[at, :ACCESS] = header
            if header.length > LONG and can_seek(files[at], header.length):
                headers[at, ACCESS] = Access.SEEKABLE
    return headers, problems


def scan(files: np.ndarray, cache: Path, decoded: Path | None) -> Headers:
    """Compressed files have to be decoded for their length. That audio is kept in `decoded`."""
    stamps = hash_texts(_describe_files(files))
    stamp, first, row_to_file = np.unique(stamps, return_index=True, return_inverse=True)
    headers = np.zeros((len(stamp), 5), np.int64)
    damage = OSError, EOFError, ValueError, KeyError, NotImplementedError, zipfile.BadZipFile
    with suppress(*damage), np.load(cache) as saved:
        _, here, there = np.intersect1d(stamp, saved["stamp"], assume_unique=True, return_indices=True)
        headers[here] = saved["files"][there]

    unread = np.flatnonzero(headers[:, RATE] == 0)
    unread = unread[np.argsort(first[unread])]  # in the order listed, which disks prefer
    headers[unread], problems = _read_files(files[first[unread]], stamp[unread], decoded)
    if len(unread) > len(problems):
        try:
            cache.parent.mkdir(parents=True, exist_ok=True)
            with atomic(cache) as file:
                np.savez(file, stamp=stamp, files=headers)
        except OSError as error:
            log.warning("The scan could not be cached (%s). Set data.cache_dir.", error)
    length, rate, channels, access, digest = (column[row_to_file] for column in headers.T)
    small = rate.astype(np.int32), channels.astype(np.int16), access.astype(np.int8)
    return Headers(length, *small, digest, stamps, problems)
