"""The length and rate of every file, from its header, remembered until the file changes."""

import logging
import os
import re
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from tqdm import tqdm

from cpc_speech.data.entry import stem
from cpc_speech.data.files import atomic
from cpc_speech.data.table import hash_texts

log = logging.getLogger("cpc")

FILES_PER_TASK = 256
# libsndfile shortens a cut-off WAV silently, and says so only in its log.
CUT_OFF_WAV = re.compile(r"^data : (\d+) \(should be \d+\)", re.MULTILINE)
UNKNOWN_WAV_SIZE = 0x7FFF0000  # and above: written by a program that could not seek back
UNKNOWN_FRAMES = 2**62


class Headers(NamedTuple):
    frames: np.ndarray  # 0 for a bad file
    rate: np.ndarray
    stamp: np.ndarray
    digest: np.ndarray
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


def _read_header(file: str) -> tuple[int, int, int] | str:
    """Frames, rate and digest, or what is wrong."""
    try:
        with soundfile.SoundFile(file) as sound:
            if sound.frames == 0:
                return "empty"
            cut = CUT_OFF_WAV.search(sound.extra_info)
            if (cut and int(cut[1]) < UNKNOWN_WAV_SIZE) or sound.frames >= UNKNOWN_FRAMES:
                return "truncated (it ends before its header says)"
            return sound.frames, sound.samplerate, _digest(file)
    except soundfile.LibsndfileError as error:
        if not os.path.exists(file):
            return "missing"
        return f"unreadable ({error.error_string.strip(' .')})" if os.path.getsize(file) else "empty"


def scan(files: np.ndarray, cache: Path) -> Headers:
    stamps = hash_texts(_describe_files(files))
    stamp, first, row_to_file = np.unique(stamps, return_index=True, return_inverse=True)
    headers = np.zeros((len(stamp), 3), np.int64)
    with suppress(OSError, EOFError, ValueError, zipfile.BadZipFile), np.load(cache) as saved:
        _, here, there = np.intersect1d(stamp, saved["stamp"], assume_unique=True, return_indices=True)
        headers[here] = saved["headers"][there]

    unread = np.flatnonzero(headers[:, 0] == 0)
    unread = unread[np.argsort(first[unread])]  # in the order listed, which disks prefer
    tasks = [unread[at : at + FILES_PER_TASK] for at in range(0, len(unread), FILES_PER_TASK)]
    problems = {}
    progress = tqdm(total=len(unread), desc="Scanning", unit="file", delay=1, disable=None, leave=False)
    with ThreadPoolExecutor(os.cpu_count()) as pool, progress:
        found = pool.map(lambda task: [_read_header(file) for file in files[first[task]]], tasks)
        for task, results in zip(tasks, found, strict=True):
            for index, result in zip(task, results, strict=True):
                if isinstance(result, str):
                    problems[files[first[index]]] = result
                else:
                    headers[index] = result
            progress.update(len(task))

    if len(unread) > len(problems):
        try:
            cache.parent.mkdir(parents=True, exist_ok=True)
            with atomic(cache) as file:
                np.savez(file, stamp=stamp, headers=headers)
        except OSError as error:
            log.warning("The scan could not be cached (%s). Set data.cache_dir.", error)
    frames, rate, digest = (column[row_to_file] for column in headers.T)
    return Headers(frames, rate, stamps, digest, problems)
