"""Kaldi data directories."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cpc_speech.data.sources.formats.wav_scp import AudioSource, read_entry
from cpc_speech.data.sources.listing import Listing, Times, as_text, columns_of_rows
from cpc_speech.data.sources.times import read_times
from cpc_speech.data.system.files import read_fields
from cpc_speech.model.errors import InputError


def read_kaldi(folder: Path) -> Listing:
    listing = _read_audio(folder)
    ids = listing.given["id"]
    for path in _tables(folder, "text", "utt2*"):
        values = {name: value for _, name, value in _pairs(path, may_be_empty=path.name != "utt2spk")}
        if set(values.values()) != {"None"}:  # as lhotse exports a field that it does not have
            listing.labels[path.name.removeprefix("utt2")] = _look_up(ids, values)

    if "spk" in listing.labels:
        speakers, origin = listing.labels.pop("spk"), "utt2spk"
    elif (folder / "spk2utt").exists():
        by_utterance = {name: spk for _, spk, names in _pairs(folder / "spk2utt") for name in names.split()}
        speakers, origin = _look_up(ids, by_utterance), "spk2utt"
    else:
        return listing
    if len(ids) and (speakers == "").all():
        raise InputError(f"{folder / origin} lists none of the utterances, such as {ids[0]}")
    listing.given["speaker"] = speakers
    listing.speakers_from = [origin]

    for path in _tables(folder, "spk2*"):  # such as spk2gender and spk2age
        label = path.name.removeprefix("spk2")
        if label != "utt" and label not in listing.labels:
            listing.labels[label] = _look_up(speakers, _speaker_traits(path))
    return listing


def _read_audio(folder: Path) -> Listing:
    sources = {name: read_entry(entry, place) for place, name, entry in _pairs(folder / "wav.scp")}
    segments = folder / "segments"
    if not segments.exists():
        ids, file, channel = columns_of_rows(((name, *source) for name, source in sources.items()), 3)
        return Listing(file, {"id": ids, "channel": channel}, first_channel=0)
    ids, recording, start, end, file, channel = columns_of_rows(_segments(segments, sources), 6)

    def place(row: int) -> str:
        return f"{segments}, utterance {ids[row]}"

    times = Times(read_times(start, place, 0.0), read_times(end, place, np.inf))
    return Listing(file, {"id": ids, "recording": recording, "channel": channel}, times, first_channel=0)


def _tables(folder: Path, *patterns: str) -> list[Path]:
    """Files with a suffix are backups or other forms, such as `utt2spk.bak`."""
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern))
    return [path for path in paths if path.is_file() and not path.suffix]


def _look_up(keys: np.ndarray, values: dict[str, str]) -> np.ndarray:
    return as_text([values.get(key, "") for key in keys.tolist()])


def _pairs(path: Path, may_be_empty: bool = False) -> Iterator[tuple[str, str, str]]:
    """The place, the id and the rest of each line."""
    seen = set()
    for place, fields in read_fields(path, maxsplit=1):
        if len(fields) < 2 and not may_be_empty:
            raise InputError(f"{place}: expected an id and a value, got {fields[0]!r}")
        if fields[0] in seen:
            raise InputError(f"{place}: {fields[0]!r} is listed twice")
        seen.add(fields[0])
        yield place, fields[0], "".join(fields[1:])


def _speaker_traits(path: Path) -> dict[str, str]:
    """Recipes often write a speaker's line once for each chapter or utterance."""
    traits: dict[str, str] = {}
    for place, (speaker, *rest) in read_fields(path, maxsplit=1):
        value = "".join(rest)
        if traits.setdefault(speaker, value) != value:
            raise InputError(f"{place}: {speaker!r} is both {traits[speaker]!r} and {value!r}")
    return traits


def _segments(path: Path, sources: dict[str, AudioSource]) -> Iterator[list[str]]:
    """Utterance, recording, start, end, file and channel."""
    for place, fields in read_fields(path):
        if len(fields) not in (4, 5):
            raise InputError(f"{place}: expected utterance, recording, start and end")
        if fields[1] not in sources:
            raise InputError(f"{place}: recording {fields[1]!r} is not in wav.scp")
        source = sources[fields[1]]
        listed_channel = fields[4] if len(fields) == 5 else ""
        yield [*fields[:4], source.file, source.channel or listed_channel]
