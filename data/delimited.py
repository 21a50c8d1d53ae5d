"""Comma, semicolon, tab and pipe separated tables of utterances."""

import csv
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path

from cpc_speech.data.entry import AUDIO_SUFFIXES, Entry, is_audio, parse_time
from cpc_speech.data.files import read_lines
from cpc_speech.model.errors import InputError

DELIMITERS = "\t|;,"
# What each column may be called, best name first, ignoring case, spaces and underscores.
COLUMNS = {
    "file": "path audiofilepath filepath audiopath wavpath wav file filename wavfilename audiofile audio",
    "id": "id uttid utteranceid utt",
    "speaker": "speaker speakerid spkid spk clientid speakername",
    "recording": "recording recordingid session sessionid chapter chapterid",
    "start": "start starttime begin offset",
    "end": "end endtime stop",
    "duration": "duration",
}
NAMES_AUDIO = re.compile(rf"\w({'|'.join(map(re.escape, AUDIO_SUFFIXES))})\b", re.IGNORECASE)


def find_columns(header: Iterable[str]) -> dict[str, int]:
    """Map each role that the header has to its position."""
    names = [re.sub(r"[\W_]", "", name).lower() for name in header]
    columns = {}
    for role, aliases in COLUMNS.items():
        if found := [alias for alias in aliases.split() if alias in names]:
            columns[role] = names.index(found[0])
    if "stop" in names and "wav" in names:  # SpeechBrain counts samples
        columns["in_samples"] = columns["end"]
    return columns


def entry_from(cells: Mapping[str, str], place: str) -> Entry:
    """Make an entry from one row's text by role."""
    get = cells.get
    if not get("file"):
        raise InputError(f"{place}: no audio path")
    start, end = 0.0, math.inf
    if get("start"):
        start = parse_time(cells["start"], place)
    if get("end"):
        end = parse_time(cells["end"], place)
    elif get("start") and get("duration"):
        end = start + parse_time(cells["duration"], place)
    return Entry(
        cells["file"],
        get("id", ""),
        get("speaker", ""),
        get("recording", ""),
        start,
        end,
        "in_samples" in cells,
    )


def split_row(line: str, delimiter: str) -> list[str]:
    """Split one line. Between tabs or pipes a quote is ordinary text unless it wraps a cell."""
    cells = [cell.strip() for cell in line.split(delimiter)]
    if '"' not in line:
        return cells
    return [c[1:-1].replace('""', '"') if len(c) > 1 and c[0] == c[-1] == '"' else c for c in cells]


def _rows(path: Path, delimiter: str, skip: int) -> Iterator[tuple[int, list[str]]]:
    lines = islice(read_lines(path), skip, None)
    if delimiter in "\t|":
        yield from ((number, split_row(line, delimiter)) for number, line in enumerate(lines, skip + 1))
        return
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = skip + 1
    try:
        for cells in reader:
            if skip + reader.line_num > number and any(NAMES_AUDIO.search(c) for c in cells if "\n" in c):
                raise csv.Error("the quoted text runs into the rows below")
            yield number, cells
            number = skip + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {number}: unbalanced quote ({error})") from None


def read_table(path: Path, delimiter: str, skip: int, columns: dict[str, int], width: int) -> Iterator[Entry]:
    """Read the rows after the first `skip` lines, each of `width` cells."""
    needed = max(columns.values()) + 1
    prefix = f"{path}, line "
    untimed = not columns.keys() & {"start", "end"}
    name, speaker, recording = (columns.get(role, -1) for role in ("id", "speaker", "recording"))
    for number, cells in _rows(path, delimiter, skip):
        if len(cells) < needed or (len(cells) > width and any(cells[width:])):
            if not "".join(cells).strip():
                continue
            raise InputError(f"{prefix}{number}: {len(cells)} cells where the first row has {width}")
        if untimed and (file := cells[columns["file"]].strip()):  # the common case, at half the cost
            cells.append("")
            yield Entry(file, cells[name].strip(), cells[speaker].strip(), cells[recording].strip())
        elif any((by_role := {role: cells[at].strip() for role, at in columns.items()}).values()):
            yield entry_from(by_role, f"{prefix}{number}")


def pipe_columns(cells: list[str]) -> dict[str, int] | None:
    """The columns of `path|text|speaker`, or of `path|number|text`, which have no header."""
    if not is_audio(cells[0]) or len(cells) > 3:
        return None
    if len(cells) < 3:
        return {"file": 0}
    return {"file": 0, "speaker": 1 if cells[1].isdigit() and not cells[2].isdigit() else 2}
