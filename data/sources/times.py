"""A manifest's columns of start, end and duration: recognising their names, and reading their values."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cpc_speech.data.entry import parse_time, plain_name, words_of_name
from cpc_speech.data.sources.listing import Columns, Place, Times
from cpc_speech.model.errors import InputError

UNITS = ("seconds", "milliseconds", "samples")
# Matched against a plain name, so `Begin Time (s)` is "begintimes".
TIME_NAME = re.compile(
    r"""
    (?:seg|segment|utt|utterance|audio|clip|speech|turn)?
    (?:time|t|(?P<samples_first>sample))?
    (?:
        (?P<start>start|begin|beg|onset|from|xmin|(?<=t)(?:0|min))
      | (?P<offset>offset)
      | (?P<end>end|stop|finish|to|xmax|(?<=t)(?:1|max))
      | (?P<duration>duration|dur|length|num(?=samples))
    )
    (?:time)?(?:in)?
    (?:
        (?P<seconds>s|secs?|seconds?|ssmsec|hhmmssms)  # the last two are ELAN's ss.msec and hh:mm:ss.ms
      | (?P<milliseconds>ms|msecs?|millis|milliseconds?)
      | (?P<samples>samples?)
    )?
    """,
    re.VERBOSE,
)
TIME_WORDS = {"start", "begin", "onset", "offset", "end", "stop"}
EVERYDAY_WORDS = ("from", "to", "length")  # these name times only above numbers
OPEN_END = re.compile(r"-1([.,]0*)?")  # Kaldi's way to say "to the end of the file"


class TimeColumn(NamedTuple):
    name: str
    unit: str | None  # where the name states one


def is_time_name(name: str) -> bool:
    return TIME_NAME.fullmatch(plain_name(name)) is not None


def read_times(texts: np.ndarray, place: Place, empty: float) -> np.ndarray:
    """Empty cells get `empty`. Where that is infinite, -1 gets it too."""
    times = np.full(len(texts), empty)
    unread = np.flatnonzero(texts != "")
    with suppress(ValueError):  # plain numbers are converted all at once
        times[unread] = texts[unread].astype(float)
        is_valid = (times[unread] >= 0) & (times[unread] < np.inf)
        unread = unread[~is_valid]
    for row in unread.tolist():
        if empty == np.inf and OPEN_END.fullmatch(texts[row]):
            times[row] = np.inf
        else:
            times[row] = parse_time(texts[row], place(row))
    return times


def take_times(columns: Columns, path: Path, place: Place) -> Times | None:
    """Where each row lies in its file. The columns of start and end are removed from `columns`."""
    found = _find_time_columns(columns, path)
    start, end, duration = found.get("start"), found.get("end"), found.get("duration")
    if not start and not end:
        return None
    used = [column for column in (start, end or duration) if column]
    names = " and ".join(f"`{column.name}`" for column in used)
    units = {column.unit for column in used if column.unit}
    if len(units) > 1:
        raise InputError(f"{path}: {names} are in different units. Give both in one")

    rows = len(columns[used[0].name])
    times = Times(np.zeros(rows), np.full(rows, np.inf), next(iter(units), None), names)
    times.is_speechbrain = {"wav", "stop"} <= set(map(plain_name, columns))
    if start:
        times.start = read_times(columns[start.name], place, 0.0)
    if duration:
        durations = read_times(columns[duration.name], place, np.inf)
        if end and duration.unit in (None, "seconds"):
            times.duration = durations
        if start and duration.unit in (None, times.unit):
            times.end = np.where(columns[start.name] == "", np.inf, times.start + durations)
    if end:
        ends = read_times(columns[end.name], place, np.inf)
        times.end = np.where(columns[end.name] == "", times.end, ends)
    for column in filter(None, (start, end)):
        del columns[column.name]
    return times


def _is_numeric(texts: np.ndarray) -> bool:
    sample = [text for text in texts[:100].tolist() if text]
    return bool(sample) and all(re.fullmatch(r"-?[\d.,]+|\d+:[\d:.,]+", text) for text in sample)


def _find_time_columns(columns: Columns, path: Path) -> dict[str, TimeColumn]:
    """The column for each of start, end and duration that the manifest has."""
    found: dict[str, list[TimeColumn]] = {"start": [], "offset": [], "end": [], "duration": []}
    for name, values in columns.items():
        match = TIME_NAME.fullmatch(plain_name(name))
        if not match or (plain_name(name) in EVERYDAY_WORDS and not _is_numeric(values)):
            continue
        role = next(role for role in found if match[role])
        default_unit = "samples" if match["samples_first"] else None
        found[role].append(TimeColumn(name, next((unit for unit in UNITS if match[unit]), default_unit)))

    # An offset is the end after an onset, and otherwise the start.
    offsets = found.pop("offset")
    has_onset = any("onset" in column.name.lower() for column in found["start"])
    found["end" if has_onset else "start"] += offsets

    if not found["start"] or not (found["end"] or found["duration"]):
        recognised = {column.name for candidates in found.values() for column in candidates}
        for name, values in columns.items():
            if name not in recognised and words_of_name(name) & TIME_WORDS and _is_numeric(values):
                raise InputError(
                    f"{path}: `{name}` may say where utterances lie. Call it `start` or `end` if it does "
                    "(data.time_unit gives the unit), and something unlike them if it does not"
                )
    for role in ("start", "end"):
        unitless = [column.name for column in found[role] if not column.unit]
        for other in unitless[1:]:
            if not np.array_equal(columns[unitless[0]], columns[other]):
                raise InputError(f"{path}: `{unitless[0]}` and `{other}` both give the {role}. Rename one")
    return {
        role: next((column for column in candidates if column.unit == "seconds"), candidates[0])
        for role, candidates in found.items()
        if candidates
    }
