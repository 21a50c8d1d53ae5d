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
    if UNSAFE.search(name):
        name = UNSAFE.sub("-", name)
    if len(name) > LONGEST_ID // 4 and len(encoded := name.encode()) > LONGEST_ID:
        name = f"{encoded[:200].decode(errors='ignore')}~{int(hash_texts([name])[0]) % 2**48:012x}"
    return name


def check_repeats(table: Table, source: Path, timed: bool) -> None:
    """Rows for the same audio that differ in more than their id point to a column that was not understood."""
    _, first, group = np.unique(table.stamp + table.keys(), return_index=True, return_inverse=True)
    again = np.flatnonzero(first[group] != np.arange(len(table)))
    if not len(again):
        return
    later, earlier = table[again], table[first[group[again]]]
    differing = [
        name for name in ("speaker", *table.sheet) if (later.labels(name) != earlier.labels(name)).any()
    ]
    if ("speaker" in differing and not timed) or (differing and 2 * len(again) >= len(table)):
        row = int((later.labels(differing[0]) != earlier.labels(differing[0])).argmax())
        raise InputError(
            f"{source} lists the same audio of {later.file[row]} more than once, with another "
            f"{', '.join(f'`{name}`' for name in differing)}. "
            "Columns `start`, `end` or `channel` tell its parts apart"
        )
    log.warning(
        "%s repeats the audio of an earlier row in %d rows, such as %s. It counts once.",
        source,
        len(again),
        later.id[0],
    )


def _sound_alike(table: Table, first: int, second: int) -> bool:
    try:
        one, other = (table.read(row, 0, 4 * SAMPLE_RATE) for row in (first, second))
    except AudioError:
        return False
    size = 2 * max(len(one), len(other), 1)  # at any lag, since encoders delay
    overlap = np.fft.irfft(np.fft.rfft(one, size) * np.fft.rfft(other, size).conj())
    return bool(np.abs(overlap).max() >= 0.5 * np.linalg.norm(one) * np.linalg.norm(other))


def _bare(name: str) -> str:
    return stem(name) if is_audio(name) else name  # TIMIT's copies are called SA1.WAV.wav


def without_copies(table: Table) -> Table:
    """Of a recording that is there in several formats, keep the best."""
    if not len(table) or np.strings.endswith(table.file, os.path.splitext(table.file[0])[1]).all():
        return table
    suffixes = [file.rpartition(".")[2] for file in table.file]
    groups = defaultdict(list)
    columns = (table.file, table.speaker, table.recording, table.start, table.channel)
    for row, (file, speaker, recording, *part) in enumerate(zip(*(c.tolist() for c in columns), strict=True)):
        folders = [_bare(name) for name in recording.split("/") if not CONTAINER.fullmatch(name)]
        name = _bare(stem(file))
        groups[name, speaker, "/".join(f for f in folders if f != name), *part].append(row)
    pairs, length = [], table.length
    for rows in (rows for rows in groups.values() if len(rows) > 1):
        best, *rest = sorted(rows, key=lambda row: (format_rank(table.file[row]), len(table.file[row])))
        pairs += [
            (best, r)
            for r in rest
            if suffixes[r] != suffixes[best] and abs(length[r] - length[best]) <= PADDING
        ]
    # A corpus is converted as a whole, so a few pairs speak for all.
    if not all(_sound_alike(table, *pair) for pair in pairs[:: 1 + len(pairs) // PAIRS_TO_TRUST]):
        pairs = [pair for pair in pairs if _sound_alike(table, *pair)]
    if not pairs:
        return table
    log.info(
        "Leaving out %s copies in another format, such as %s.", f"{len(pairs):,}", table.file[pairs[0][1]]
    )
    return table[np.delete(np.arange(len(table)), [copy for _, copy in pairs])]


def with_unique_ids(table: Table) -> Table:
    """Drop rows that are listed twice, give rows that share an id longer ones, and sort."""
    _, first = np.unique(table.stamp + table.keys(), return_index=True)
    if len(first) < len(table):
        table = table[np.sort(first)]
    table = _sorted(table)
    repeats = np.flatnonzero(table.id[:-1] == table.id[1:])
    if len(clashing := np.union1d(repeats, repeats + 1)):
        ids, prefix = table.id.copy(), common_folder(table.file[clashing])
        taken = Counter(ids)
        _, track_of, segments = np.unique(table.tracks(), return_inverse=True, return_counts=True)
        for row in clashing:
            longer = os.path.splitext(table.file[row].removeprefix(prefix))[0]
            if table.channel[row] != MIXED:
                longer += f"-ch{table.channel[row]}"
            if segments[track_of[row]] > 1:
                longer += f"-{table.start[row] * 1000 // SAMPLE_RATE:09d}"
            taken[longer := safe_id(longer)] += 1
            ids[row] = longer if taken[longer] == 1 else safe_id(f"{longer}~{taken[longer]}")
        table = _sorted(replace(table, id=ids))
    return table


def _sorted(table: Table) -> Table:
    in_order = (table.id[:-1] <= table.id[1:]).all()
    return table if in_order else table[np.argsort(table.id, kind="stable")]
