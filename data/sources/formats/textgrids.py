"""Praat TextGrids: which utterances each one labels, and which of its tiers holds their phones."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from praatio import textgrid
from praatio.utilities.errors import PraatioException

from cpc_speech.data.entry import plain_name, stem
from cpc_speech.data.system.files import find_files
from cpc_speech.data.table import Table
from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import SAMPLE_RATE

PHONE_TIER = re.compile(r"(?i)(?<![a-z])(phon[a-z]*|mau\b)")
WORD_TIER = re.compile(r"(?i)word|\bort|transcr|sentence|utterance|syllab|text|token")
SILENCE = "SIL"  # what an empty interval is called


class Interval(NamedTuple):
    start: float  # seconds
    end: float
    phone: str


Tiers = dict[str, list[Interval]]
Key = TypeVar("Key")


def read_textgrids(path: Path, table: Table) -> Iterator[tuple[str, Interval]]:
    """Each utterance's id and intervals. A TextGrid is named for an utterance, or else for an audio file."""
    grids = defaultdict(list)
    for file in map(Path, find_files(path)) if path.is_dir() else [path]:
        if file.suffix.lower() == ".textgrid":
            grids[file.stem].append(file)
    row_of_id = {name: row for row, name in enumerate(table.id)}
    rows_of_file = defaultdict(list)
    for row, audio in enumerate(table.file):
        if table.id[row] not in grids:
            rows_of_file[stem(audio)].append(row)

    for name, namesakes in grids.items():
        rows = [row_of_id[name]] if name in row_of_id else rows_of_file[name]
        if not rows:
            continue
        for file, own_rows in _pair_up(namesakes, rows, table).items():
            tiers = _read_phone_tiers(file)
            for row in own_rows:
                first, last = table.start[row] / SAMPLE_RATE, table.end[row] / SAMPLE_RATE
                if name in row_of_id or (len(own_rows) == 1 and first == 0 and len(tiers) == 1):
                    first, last = 0, np.inf  # the whole TextGrid is this utterance's
                within = {tier: _cut(intervals, first, last) for tier, intervals in tiers.items()}
                for interval in _speakers_tier(within, file, table.id[row], table.speaker[row]):
                    yield table.id[row], interval


def _cut(intervals: list[Interval], first: float, last: float) -> list[Interval]:
    """The part between two times, counted from the first."""
    return [
        Interval(max(start, first) - first, min(end, last) - first, phone)
        for start, end, phone in intervals
        if end > first and start < last
    ]


def _read_phone_tiers(file: Path) -> Tiers:
    try:
        grid = textgrid.openTextgrid(str(file), includeEmptyIntervals=True, reportingMode="silence")
    except (PraatioException, ValueError, IndexError) as error:
        raise InputError(f"{file} is not a readable TextGrid ({error})") from None
    tiers = [tier for tier in grid.tiers if PHONE_TIER.search(tier.name)]
    if not tiers and len(grid.tiers) == 1 and not WORD_TIER.search(grid.tierNames[0]):
        tiers = list(grid.tiers)
    tiers = [tier for tier in tiers if isinstance(tier, textgrid.IntervalTier)]
    if not tiers:
        raise InputError(f"{file} needs an interval tier named `phones`; it has {', '.join(grid.tierNames)}")
    return {
        tier.name: [Interval(start, end, label or SILENCE) for start, end, label in tier.entries]
        for tier in tiers
    }


def _speakers_tier(tiers: Tiers, file: Path, utterance: str, speaker: str) -> list[Interval]:
    """An aligner gives each speaker of a conversation a tier, such as `ann - phones`."""
    candidates = list(tiers)
    if len(candidates) > 1 and plain_name(speaker):
        own = [name for name in tiers if plain_name(PHONE_TIER.sub("", name)) == plain_name(speaker)]
        candidates = own or candidates
    speaking = [name for name in candidates if any(interval.phone != SILENCE for interval in tiers[name])]
    if len(speaking) > 1:
        raise InputError(
            f"{file}: the tiers {', '.join(speaking)} all label {utterance}, whose speaker is "
            f"{speaker or 'unknown'}. List each turn in a manifest, with its speaker named as in the tiers, "
            "or keep one tier"
        )
    return tiers[(speaking or candidates)[0]]


def _pair_up(grids: list[Path], rows: list[int], table: Table) -> dict[Path, list[int]]:
    """Give utterances the TextGrids of their name. Where several have one name, their folders decide."""
    rows_of_file = defaultdict(list)
    for row in rows:
        rows_of_file[table.file[row]].append(row)
    if len(grids) == len(rows_of_file) == 1:
        return {grids[0]: rows}

    grids_in_folder = defaultdict(list)
    for grid, folders in zip(grids, _without_shared([set(grid.parts[:-1]) for grid in grids]), strict=True):
        for folder in folders:
            grids_in_folder[folder].append(grid)
    audio_folders = [{*file.split("/")[:-1], table.speaker[own[0]]} for file, own in rows_of_file.items()]

    # Each audio file claims the TextGrid with which it shares most folders, and the best claim wins.
    claims: dict[Path, Counter[str]] = defaultdict(Counter)
    for file, folders in zip(rows_of_file, _without_shared(audio_folders), strict=True):
        shared = Counter(grid for folder in folders for grid in grids_in_folder.get(folder, []))
        if best_grid := _clear_winner(shared):
            claims[best_grid][file] = shared[best_grid]
    winners = {grid: _clear_winner(claimants) for grid, claimants in claims.items()}
    paired = {grid: rows_of_file[file] for grid, file in winners.items() if file}
    if not paired:
        raise InputError(
            f"cannot tell which audio {grids[0]} labels, since several files are called {grids[0].stem}. "
            "Put the TextGrids in folders named as the audio's, or name them by utterance id"
        )
    return paired


def _without_shared(sets: list[set[str]]) -> list[set[str]]:
    """What all of them have cannot tell them apart."""
    shared = set.intersection(*sets) if len(sets) > 1 else set()
    return [each - shared for each in sets]


def _clear_winner(counts: Counter[Key]) -> Key | None:
    best = counts.most_common(2)
    if not best or (len(best) == 2 and best[0][1] == best[1][1]):
        return None
    return best[0][0]
