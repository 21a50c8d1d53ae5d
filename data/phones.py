"""Phone alignments: CTM, Praat TextGrids, or the CPC paper's one integer per 10 ms."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
from praatio import textgrid
from praatio.utilities.errors import PraatioException

from cpc_speech.data.entry import parse_time
from cpc_speech.data.files import read_fields
from cpc_speech.data.table import Table
from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import FRAME, FRAMES_PER_SECOND

UNLABELLED = -1
SLACK = 25  # frames by which an alignment may run past its audio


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
    for utterance, start, end, phone in _read_textgrids(path) if is_praat else _read_text(path):
        if utterance in frames:
            span = round(start * FRAMES_PER_SECOND), round(end * FRAMES_PER_SECOND)
            rows[utterance] += [*span, numbers.setdefault(phone, len(numbers))]
    if not rows:
        raise InputError(
            f"{path} has labels for none of the corpus's utterances, whose ids are like {table.id[0]}"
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


def _read_text(path: Path) -> Iterator[tuple[str, float, float, str]]:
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


def _read_textgrids(path: Path) -> Iterator[tuple[str, float, float, str]]:
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.suffix.lower() != ".textgrid" or file.name.startswith("."):
            continue
        try:
            grid = textgrid.openTextgrid(str(file), includeEmptyIntervals=True, reportingMode="silence")
        except (PraatioException, ValueError, IndexError) as error:
            raise InputError(f"{file} is not a readable TextGrid ({error})") from None
        tiers = [tier for tier in grid.tiers if "phon" in tier.name.lower()] or grid.tiers
        if len(tiers) != 1 or not isinstance(tiers[0], textgrid.IntervalTier):
            raise InputError(
                f"{file} needs one interval tier named `phones`; it has {', '.join(grid.tierNames)}"
            )
        yield from ((file.stem, start, end, label or "SIL") for start, end, label in tiers[0].entries)
