"""Phone alignments: CTM, Praat TextGrids, or the CPC paper's one integer per 10 ms."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from pathlib import Path

import numpy as np
from praatio import textgrid
from praatio.utilities.errors import PraatioException

from cpc_speech.data.entry import parse_time, stem
from cpc_speech.data.files import find_files, read_fields
from cpc_speech.data.table import Table
from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import FRAME, FRAMES_PER_SECOND, SAMPLE_RATE

UNLABELLED = -1
SLACK = 25  # frames by which an alignment may run past its audio
POSITION = re.compile(r"(?<=.)_[BIES]$")  # Kaldi's
# Only ARPAbet's vowels: a digit after anything else may be a tone.
STRESS = re.compile(r"(?i)(?<=^(?:A[AEHOWXY]|E[HRY]|I[HXY]|O[WY]|U[HWX]))[012]$|[\u02c8\u02cc]")
PHONE_TIER = re.compile(r"(?i)(?<![a-z])(phon|mau\b)")
WORD_TIER = re.compile(r"(?i)word|\bort|transcr|sentence|utterance|syllab|text|token")
Label = tuple[str, float, float, str]  # utterance, start, end, phone


@dataclass(frozen=True)
class Alignments:
    names: list[str]
    segments: dict[str, np.ndarray]  # per utterance, rows of first frame, end frame and phone number

    def frames(self, utterance: str, count: int) -> np.ndarray:
        """The phone number of each frame."""
        labels = np.full(count, UNLABELLED)
        for first, end, phone in self.segments.get(utterance, np.empty((0, 3), int)).tolist():
            labels[first:end] = phone
        return labels


def read_alignments(path: Path, table: Table) -> Alignments:
    """Read the labels of the table's utterances, and refuse labels made for other audio."""
    if not path.exists():
        raise InputError(f"phones {path} does not exist")
    frames = dict(zip(table.id, (table.length // FRAME).tolist(), strict=True))
    numbers: dict[str, int] = {}
    rows: dict[str, list[int]] = defaultdict(list)
    is_praat = path.is_dir() or path.suffix.lower() == ".textgrid"
    for utterance, start, end, phone in _read_textgrids(path, table) if is_praat else _read_text(path):
        if utterance in frames:
            span = round(start * FRAMES_PER_SECOND), round(end * FRAMES_PER_SECOND)
            rows[utterance] += [*span, numbers.setdefault(_unmarked(phone), len(numbers))]
    if not rows:
        raise InputError(
            f"{path} has labels for none of the corpus's utterances, whose ids are like {table.id[0]}"
        )
    words = [name for name in numbers if len(name) > 3 and name.isascii() and name.isalpha()]
    if len(words) > max(2, 0.3 * len(numbers)):
        raise InputError(
            f"{path} holds words, such as {words[0]!r} and {words[1]!r}, where phones are needed"
        )

    segments = {}
    for utterance, flat in rows.items():
        found = np.array(flat, np.int32).reshape(-1, 3)
        segments[utterance] = found[found[:, 0].argsort()]
        labelled, heard = found[:, 1].max(), frames[utterance]
        if labelled > heard + SLACK:
            raise InputError(
                f"{path} does not match the audio: {utterance} has labels for "
                f"{labelled / FRAMES_PER_SECOND:g} s but lasts {heard / FRAMES_PER_SECOND:g} s"
            )
    covered = sum(int(found[-1, 1]) for found in segments.values()) / max(1, sum(frames[u] for u in segments))
    if covered < 0.6:
        raise InputError(f"{path} does not match the audio: its labels end {covered:.0%} of the way through")
    return Alignments(list(numbers), segments)


@lru_cache(maxsize=4096)
def _unmarked(phone: str) -> str:
    """AH0, AH1 and AH_B are one phone."""
    return STRESS.sub("", POSITION.sub("", phone)) or phone


def _read_text(path: Path) -> Iterator[Label]:
    for place, fields in read_fields(path):
        if fields[0].startswith((";;", "#")):
            continue
        if len(fields) > 1 and all(map(str.isdigit, fields[1:])) and path.suffix.lower() != ".ctm":
            end = 0
            for phone, run in groupby(fields[1:]):
                start, end = end, end + len(list(run))
                yield fields[0], start / FRAMES_PER_SECOND, end / FRAMES_PER_SECOND, phone
        elif len(fields) in (5, 6):
            begin = parse_time(fields[2], place)
            yield fields[0], begin, begin + parse_time(fields[3], place), fields[4]
        else:
            raise InputError(
                f"{place}: expected `id channel start duration phone`, or an id and an integer per frame"
            )


def _pair_up(grids: list[Path], rows: list[int], table: Table) -> dict[Path, list[int]]:
    """Give utterances the TextGrids of their name. Where several have one name, their folders decide."""
    files = defaultdict(list)
    for row in rows:
        files[table.file[row]].append(row)
    if len(grids) == len(files) == 1:
        return {grids[0]: rows}
    by_folder = defaultdict(list)
    shared = set.intersection(*(set(grid.parts[:-1]) for grid in grids)) if len(grids) > 1 else set()
    for grid in grids:
        for folder in set(grid.parts[:-1]) - shared:
            by_folder[folder].append(grid)
    places = {file: {*file.split("/")[:-1], table.speaker[own[0]]} for file, own in files.items()}
    everywhere = set.intersection(*places.values()) if len(places) > 1 else set()
    claims: dict[Path, list[tuple[int, str]]] = defaultdict(list)
    for file, folders in places.items():
        scores = Counter(grid for folder in folders - everywhere for grid in by_folder.get(folder, []))
        best = scores.most_common(2)
        if best and (len(best) == 1 or best[0][1] > best[1][1]):
            claims[best[0][0]].append((best[0][1], file))
    paired = {}
    for grid, found in claims.items():
        found.sort(reverse=True)
        if len(found) == 1 or found[0][0] > found[1][0]:
            paired[grid] = files[found[0][1]]
    if not paired:
        raise InputError(
            f"cannot tell which audio {grids[0]} labels, since several files are called {grids[0].stem}. "
            "Put the TextGrids in folders named as the audio's, or name them by utterance id"
        )
    return paired


def _read_tier(file: Path) -> list[tuple[float, float, str]]:
    try:
        grid = textgrid.openTextgrid(str(file), includeEmptyIntervals=True, reportingMode="silence")
    except (PraatioException, ValueError, IndexError) as error:
        raise InputError(f"{file} is not a readable TextGrid ({error})") from None
    tiers = [tier for tier in grid.tiers if PHONE_TIER.search(tier.name)]
    if not tiers and len(grid.tiers) == 1 and not WORD_TIER.search(grid.tierNames[0]):
        tiers = list(grid.tiers)
    if len(tiers) != 1 or not isinstance(tiers[0], textgrid.IntervalTier):
        raise InputError(f"{file} needs one interval tier named `phones`; it has {', '.join(grid.tierNames)}")
    return [(start, end, label or "SIL") for start, end, label in tiers[0].entries]


def _read_textgrids(path: Path, table: Table) -> Iterator[Label]:
    """A TextGrid is named for an utterance, or else for an audio file."""
    grids, by_file = defaultdict(list), defaultdict(list)
    for file in map(Path, find_files(path)) if path.is_dir() else [path]:
        if file.suffix.lower() == ".textgrid":
            grids[file.stem].append(file)
    by_id = {name: row for row, name in enumerate(table.id)}
    for row, audio in enumerate(table.file):
        by_file[stem(audio)].append(row)
    for name, namesakes in grids.items():
        rows = [by_id[name]] if name in by_id else [r for r in by_file[name] if table.id[r] not in grids]
        for file, own in _pair_up(namesakes, rows, table).items() if rows else []:
            labels = _read_tier(file)
            for row in own:
                first, last = table.start[row] / SAMPLE_RATE, table.end[row] / SAMPLE_RATE
                if name in by_id or (len(own) == 1 and not first):
                    first, last = 0, np.inf
                for start, end, phone in labels:
                    if end > first and start < last:
                        yield table.id[row], max(start, first) - first, min(end, last) - first, phone
