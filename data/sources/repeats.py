"""Audio that is there twice counts once, and every utterance gets an id of its own that is a safe name."""

import logging
import os
import re
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from cpc_speech.data.entry import format_rank, is_audio, stem
from cpc_speech.data.sources.paths import CONTAINER, common_folder
from cpc_speech.data.table import Table, hash_texts
from cpc_speech.model.audio import MIXED, AudioError
from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import SAMPLE_RATE

log = logging.getLogger("cpc")

UNSAFE = re.compile(r"[/\\\x00-\x1f\x7f-\x9f\u2028\u2029]")
LONGEST_ID = 251  # bytes; with `.npy`, the longest name that a file can have
PADDING = SAMPLE_RATE // 4  # what an encoder may add to a copy
PAIRS_TO_TRUST = 20


def safe_id(name: str) -> str:
    """Ids become file names and lines of text."""
    name = UNSAFE.sub("-", name)
    if len(name.encode()) > LONGEST_ID:
        start = name.encode()[:200].decode(errors="ignore")
        name = f"{start}~{int(hash_texts([name])[0]) % 2**48:012x}"
    return name


def _first_rows(table: Table) -> np.ndarray:
    """For each row, the first row that lists the same audio."""
    _, first, group = np.unique(table.stamp + table.keys(), return_index=True, return_inverse=True)
    return first[group]


def check_repeats(table: Table, source: Path, timed: bool) -> None:
    """Rows for the same audio that differ in more than their id point to a column that was not understood."""
    first = _first_rows(table)
    repeats = np.flatnonzero(first != np.arange(len(table)))
    if not len(repeats):
        return
    later, earlier = table[repeats], table[first[repeats]]
    differs = {name: later.labels(name) != earlier.labels(name) for name in ("speaker", *table.label_names)}
    differing = [name for name, rows in differs.items() if rows.any()]

    if "speaker" in differing and not timed:  # two people may well speak during the same segment
        conflicts = differs["speaker"]
    elif differing and 2 * len(repeats) >= len(table):
        conflicts = differs[differing[0]]
    elif "text" in differing:  # such as a translation; keeping either might be wrong
        both_have_text = (later.labels("text") != "") & (earlier.labels("text") != "")
        conflicts = differs["text"] & both_have_text & ~differs["speaker"]
    else:
        conflicts = np.zeros(len(repeats), bool)
    if conflicts.any():
        raise InputError(
            f"{source} lists the same audio of {later.file[conflicts.argmax()]} more than once, with another "
            f"{', '.join(f'`{name}`' for name in differing)}. "
            "Keep one row, or add columns `start`, `end` or `channel` to tell its parts apart"
        )
    log.warning(
        "%s repeats the audio of an earlier row in %d rows, such as %s. It counts once.",
        source,
        len(repeats),
        later.id[0],
    )


def _sound_alike(table: Table, first: int, second: int) -> bool:
    """Whether their starts correlate, at any lag, since encoders delay."""
    try:
        one = table.read(first, 0, 4 * SAMPLE_RATE)
        other = table.read(second, 0, 4 * SAMPLE_RATE)
    except AudioError:
        return False
    size = 2 * max(len(one), len(other), 1)
    correlation = np.fft.irfft(np.fft.rfft(one, size) * np.fft.rfft(other, size).conj())
    return bool(np.abs(correlation).max() >= 0.5 * np.linalg.norm(one) * np.linalg.norm(other))


def _without_audio_suffix(name: str) -> str:
    return stem(name) if is_audio(name) else name


def _namesakes(table: Table) -> list[list[int]]:
    """Groups of rows that differ only in their file's suffix, or in a folder such as `wav` and `flac`."""
    groups = defaultdict(list)
    columns = (table.file, table.speaker, table.recording, table.start, table.channel)
    rows = zip(*(column.tolist() for column in columns), strict=True)
    for row, (file, speaker, recording, start, channel) in enumerate(rows):
        name = _without_audio_suffix(stem(file))  # TIMIT's copies are called SA1.WAV.wav
        folders = [
            _without_audio_suffix(part) for part in recording.split("/") if not CONTAINER.fullmatch(part)
        ]
        place = "/".join(folder for folder in folders if folder != name)
        groups[name, speaker, place, start, channel].append(row)
    return [group for group in groups.values() if len(group) > 1]


def without_copies(table: Table) -> Table:
    """Of a recording that is there in several formats, keep the best."""
    if not len(table) or np.strings.endswith(table.file, os.path.splitext(table.file[0])[1]).all():
        return table
    suffixes = [file.rpartition(".")[2] for file in table.file]
    length = table.length
    pairs = []
    for rows in _namesakes(table):
        best, *rest = sorted(rows, key=lambda row: (format_rank(table.file[row]), len(table.file[row])))
        for row in rest:
            if suffixes[row] != suffixes[best] and abs(length[row] - length[best]) <= PADDING:
                pairs.append((best, row))
    # A corpus is converted as a whole, so a few pairs speak for all.
    sample = pairs[:: 1 + len(pairs) // PAIRS_TO_TRUST]
    if not all(_sound_alike(table, *pair) for pair in sample):
        pairs = [pair for pair in pairs if _sound_alike(table, *pair)]
    if not pairs:
        return table
    kept, copies = np.array(pairs).T
    log.info(
        "Leaving out %s copies in another format, such as %s.", f"{len(copies):,}", table.file[copies[0]]
    )
    return _without_rows(table, copies, kept)


def _without_rows(table: Table, dropped: np.ndarray, kept: np.ndarray) -> Table:
    """A kept row with no transcript takes the labels of its dropped repeat, if that has one."""
    if "text" in table.label_names:
        has_text = table.labels("text") != ""
        passes_on = has_text[dropped] & ~has_text[kept]
        listed = table.listed.copy()
        listed[kept[passes_on]] = listed[dropped[passes_on]]
        table = replace(table, listed=listed)
    return table[np.delete(np.arange(len(table)), dropped)]


def with_unique_ids(table: Table) -> Table:
    """Drop rows that are listed twice, give rows that share an id longer ones, and sort."""
    first = _first_rows(table)
    repeats = np.flatnonzero(first != np.arange(len(table)))
    if len(repeats):
        table = _without_rows(table, repeats, first[repeats])
    table = _sorted(table)
    same_as_next = np.flatnonzero(table.id[:-1] == table.id[1:])
    if not len(same_as_next):
        return table
    clashing = np.union1d(same_as_next, same_as_next + 1)
    return _sorted(replace(table, id=_lengthened_ids(table, clashing)))


def _lengthened_ids(table: Table, rows: np.ndarray) -> np.ndarray:
    """These rows get their path as id, with their channel and start where a file has several."""
    ids = table.id.copy()
    prefix = common_folder(table.file[rows])
    uses = Counter(ids)
    _, track_of_row, segments_in_track = np.unique(table.tracks(), return_inverse=True, return_counts=True)
    for row in rows:
        name = os.path.splitext(table.file[row].removeprefix(prefix))[0]
        if table.channel[row] != MIXED:
            name += f"-ch{table.channel[row]}"
        if segments_in_track[track_of_row[row]] > 1:
            name += f"-{table.start[row] * 1000 // SAMPLE_RATE:09d}"
        name = safe_id(name)
        uses[name] += 1
        ids[row] = name if uses[name] == 1 else safe_id(f"{name}~{uses[name]}")
    return ids


def _sorted(table: Table) -> Table:
    in_order = (table.id[:-1] <= table.id[1:]).all()
    return table if in_order else table[np.argsort(table.id, kind="stable")]
