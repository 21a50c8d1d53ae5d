"""What a manifest's columns mean. One that bears on the audio or the speaker is used, or refused by name."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from cpc_speech.configs.data import DataSettings
from cpc_speech.data.entry import parse_time
from cpc_speech.data.sources.listing import Columns, Listing, NotAManifest, Times
from cpc_speech.data.table import number_texts
from cpc_speech.model.errors import InputError

# What each column may be called, best name first, ignoring case, spaces and punctuation.
COLUMNS = {
    "file": "path audiofilepath filepath audiopath wavpath wav file filename wavfilename audiofile audio "
    "wavfile audiofilename fname relativepath",
    "id": "id uttid utteranceid utt",
    "speaker": "speaker speakerid spkid spk clientid speakername",
    "recording": "recording recordingid session sessionid chapter chapterid",
    "channel": "channel channelid channelindex channelidx channelnumber channelselector chan ch",
    "text": "text sentence transcript transcription normalizedtext wrd words txt",
}
# Speakers by another name, for manifests that have none of the above.
OTHER_SPEAKERS = re.compile(
    r"(speaker|spkr?|talker|reader|narrator|actor|voice|participant|subject|person|user|client|singer)"
    r"(id|name|label|code|no|num|number|idx|index|key)?"
)
NOT_A_SPEAKER = "N/A", "n/a", "NaN", "null"
SPEAKER_WORDS = {"speaker", "speakers", "spk", "spkr", "talker"}
TRAITS = re.compile("gender|sex|age|accent|dialect|lang|count|num|emb|role|native|change|overlap|info|^n")
UNITS = {
    "seconds": "s|secs?|seconds?",
    "milliseconds": "ms|msecs?|millis|milliseconds?",
    "samples": "samples?",
}
TIME = re.compile(
    r"(?:seg|segment|utt|utterance|audio|clip|speech|turn)?(?:time|t|(?P<samples_first>sample))?"
    r"(?:(?P<start>start|begin|beg|onset|from|(?<=t)(?:0|min)|xmin)|(?P<offset>offset)"
    r"|(?P<end>end|stop|finish|to|(?<=t)(?:1|max)|xmax)|(?P<duration>duration|dur|length|num(?=samples)))"
    r"(?:time)?(?:in)?(?:" + "|".join(f"(?P<{unit}>{names})" for unit, names in UNITS.items()) + ")?"
)
TIME_WORDS = {"start", "begin", "onset", "offset", "end", "stop"}
Place = Callable[[int], str]  # where a row stands, for messages


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def _named(role: str, header: Iterable[str]) -> list[str]:
    return [name for alias in COLUMNS[role].split() for name in header if plain(name) == alias]


def find_columns(header: Iterable[str]) -> dict[str, str]:
    """Map each role that the header has to its column."""
    header = list(header)
    return {role: found[0] for role in COLUMNS if (found := _named(role, header))}


def _speaker_column(columns: Columns, path: Path, settings: DataSettings, fallback: str) -> str | None:
    if settings.speaker_column is not None:
        wanted = plain(str(settings.speaker_column))
        if found := [name for name in columns if plain(name) == wanted]:
            return found[0]
        raise InputError(
            f"{path} has no column {settings.speaker_column!r}, which data.speaker_column names. "
            f"It has: {', '.join(columns)}"
        )
    if settings.speaker_pattern:
        return None
    filled = [name for name in columns if (columns[name] != "").any()]
    found = _named("speaker", filled) or [name for name in filled if OTHER_SPEAKERS.fullmatch(plain(name))]
    if not found:
        unclear = [n for n in filled if _words(n) & SPEAKER_WORDS and not any(map(TRAITS.match, _words(n)))]
        if unclear:
            raise InputError(f"{path}: does `{unclear[0]}` hold the speakers? data.speaker_column decides")
        return fallback if fallback in filled else None
    for other in found[1:]:
        if not np.array_equal(number_texts(columns[found[0]]), number_texts(columns[other])):
            raise InputError(
                f"{path}: `{found[0]}` and `{other}` disagree about the speakers. data.speaker_column decides"
            )
    return found[0]


def read_times(texts: np.ndarray, place: Place, empty: float) -> np.ndarray:
    """-1 is Kaldi's way to leave an end open."""
    times, rows = np.full(len(texts), empty), np.flatnonzero(texts != "")
    with suppress(ValueError):
        times[rows] = texts[rows].astype(float)
        rows = rows[~((times[rows] >= 0) & (times[rows] < np.inf))]
    for row in rows.tolist():
        is_open = empty == np.inf and re.fullmatch(r"-1([.,]0*)?", texts[row])
        times[row] = np.inf if is_open else parse_time(texts[row], place(row))
    return times


def _is_numeric(texts: np.ndarray) -> bool:
    sample = [text for text in texts[:100].tolist() if text]
    return bool(sample) and all(re.fullmatch(r"-?[\d.,]+|\d+:[\d:.,]+", text) for text in sample)


def _time_columns(columns: Columns, path: Path) -> dict[str, tuple[str, str | None]]:
    """The name and the stated unit of each of start, end and duration."""
    found: dict[str, list[tuple[str, str | None]]] = {"start": [], "offset": [], "end": [], "duration": []}
    for name in columns:
        match = TIME.fullmatch(plain(name))
        if match and (plain(name) not in ("from", "to", "length") or _is_numeric(columns[name])):
            unit = next((unit for unit in UNITS if match[unit]), match["samples_first"] and "samples")
            found[next(role for role in found if match[role])].append((name, unit))
    # An offset is the end after an onset, and otherwise the start.
    offsets = found.pop("offset")
    found["end" if any("onset" in name.lower() for name, _ in found["start"]) else "start"] += offsets
    if not found["start"] or not (found["end"] or found["duration"]):
        known = {name for names in found.values() for name, _ in names}
        for name in columns:
            if name not in known and _words(name) & TIME_WORDS and _is_numeric(columns[name]):
                raise InputError(
                    f"{path}: `{name}` may say where utterances lie. Call it `start` or `end` if it does "
                    "(data.time_unit gives the unit), and something unlike them if it does not"
                )
    for role in ("start", "end"):
        unstated = [name for name, unit in found[role] if not unit]
        if any(not np.array_equal(columns[unstated[0]], columns[other]) for other in unstated[1:]):
            raise InputError(f"{path}: `{unstated[0]}` and `{unstated[1]}` both give the {role}. Rename one")
    return {role: min(names, key=lambda n: n[1] != "seconds") for role, names in found.items() if names}


def _times(columns: Columns, path: Path, place: Place) -> Times | None:
    """Takes the columns that it uses out of `columns`."""
    found = _time_columns(columns, path)
    if not found.keys() & {"start", "end"}:
        return None
    rows = len(next(iter(columns.values())))
    used = [found[role] for role in ("start", "end" if "end" in found else "duration") if role in found]
    names, units = " and ".join(f"`{name}`" for name, _ in used), {unit for _, unit in used if unit}
    if len(units) > 1:
        raise InputError(f"{path}: {names} are in different units. Give both in one")
    times = Times(np.zeros(rows), np.full(rows, np.inf), next(iter(units), None), names)
    times.samples_by_custom = {"wav", "stop"} <= set(map(plain, columns))  # SpeechBrain
    if "duration" in found:
        name, unit = found["duration"]
        duration = read_times(columns[name], place, np.inf)
        if "end" in found and unit in (None, "seconds"):
            times.duration = duration
    if "start" in found:
        starts = columns.pop(found["start"][0])
        times.start = read_times(starts, place, 0.0)
        if "duration" in found and found["duration"][1] in (None, times.unit):
            times.end = np.where(starts == "", np.inf, times.start + duration)
    if "end" in found:
        ends = columns.pop(found["end"][0])
        times.end = np.where(ends == "", times.end, read_times(ends, place, np.inf))
    return times


def interpret(
    columns: Columns, path: Path, place: Place, settings: DataSettings, speaker_fallback: str = ""
) -> Listing:
    """Give the columns their roles. Those without one are kept as labels."""
    roles = find_columns(columns)
    if "file" not in roles:
        raise NotAManifest(
            f"{path} has no column of audio paths, such as `path`. It has: {', '.join(columns)}"
        )
    if len(pathless := np.flatnonzero(columns[roles["file"]] == "")):
        raise InputError(f"{place(pathless[0])}: no audio path")
    given: Columns = {role: columns[roles[role]] for role in ("id", "recording", "channel") if role in roles}
    speakers_from = []
    if speaker := _speaker_column(columns, path, settings, speaker_fallback):
        given["speaker"], speakers_from = columns[speaker], [f"column `{speaker}` of {path.name}"]
        for unknown in NOT_A_SPEAKER:
            given["speaker"][given["speaker"] == unknown] = ""
    times = _times(columns, path, place)
    file = columns.pop(roles["file"])
    labels = {name: values for name, values in columns.items() if name != "speaker" or name != speaker}
    if "text" in roles:
        labels["text"] = columns[roles["text"]]
    return Listing(file, given, times, labels, speakers_from)
