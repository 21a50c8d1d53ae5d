"""Kaldi data directories. Commands in wav.scp are read, never run."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cpc_speech.data.files import read_fields
from cpc_speech.data.sources.columns import read_times
from cpc_speech.data.sources.listing import Listing, Times, as_text, columns_of_rows
from cpc_speech.model.errors import InputError

FILE = r"""\s+(?P<file>"[^"$`]+"|'[^']+'|[^-\s|;&$`<>][^\s|;&$`<>]*)"""
SOX_FORMAT = r"(?:\s+(?:-[tre]\s*[\w.-]+|-b\s*\d+|-[qRDG]|-V\d?|--(?:type|rate|bits|encoding)[ =][\w.-]+))"
FFMPEG_OPTIONS = (
    r"(?:\s+(?:-(?:v|loglevel|f|ar|ab|acodec|c:a|sample_fmt)\s+\w+|-ac\s+1|-(?:y|vn|nostdin|hide_banner)))*"
)
# Commands that only convert a file, or take one of its channels. Any other option changes the audio.
PLAIN_DECODERS = [
    re.compile(rf"(?:\S*/)?{command}\s*\|")
    for command in (
        rf"(?:cat|flac(?:\s+(?:-[cds]+|--(?:stdout|decode|silent)))+){FILE}",
        rf"sph2pipe(?:\s+-f\s+(?:wav|rif)|\s+-p|\s+-c\s*(?P<channel>[12]))+{FILE}",
        rf"sox{SOX_FORMAT}*{FILE}(?:{SOX_FORMAT}|\s+-c\s*1)*\s+-"
        r"(?:\s+(?:remix\s+(?:(?P<channel>[1-9]\d*)|-)|rate(?:\s+-\w)*\s+[\d.]+k?|channels\s+1|dither))*",
        rf"ffmpeg{FFMPEG_OPTIONS}\s+-i{FILE}{FFMPEG_OPTIONS}\s+(?:-|pipe:1?)",
    )
]


def file_of(source: str, place: str) -> tuple[str, str]:
    """The file that a line of wav.scp stands for, and its channel from 0 ("" for all)."""
    if re.search(r"\.ark:\d+$", source):
        raise InputError(f"{place}: audio inside an .ark is not read. Write it out with wav-copy")
    if not source.endswith("|"):
        return source, ""
    for decoder in PLAIN_DECODERS:
        if match := decoder.fullmatch(source):
            channel = match.groupdict().get("channel")
            return match["file"].strip("\"'"), str(int(channel) - 1) if channel else ""
    raise InputError(
        f"{place}: commands are never run, and `{source}` is not a plain conversion of one file "
        "by flac, sph2pipe, sox or ffmpeg. List the audio file itself"
    )


def _pairs(path: Path, may_be_empty: bool = False) -> Iterator[tuple[str, str, str]]:
    seen = set()
    for place, fields in read_fields(path, maxsplit=1):
        if len(fields) < 2 and not may_be_empty:
            raise InputError(f"{place}: expected an id and a value, got {fields[0]!r}")
        if fields[0] in seen:
            raise InputError(f"{place}: {fields[0]!r} is listed twice")
        seen.add(fields[0])
        yield place, fields[0], "".join(fields[1:])


def _segments(path: Path, files: dict[str, tuple[str, str]]) -> Iterator[list[str]]:
    for place, fields in read_fields(path):
        if len(fields) not in (4, 5):
            raise InputError(f"{place}: expected utterance, recording, start and end")
        if fields[1] not in files:
            raise InputError(f"{place}: recording {fields[1]!r} is not in wav.scp")
        file, channel = files[fields[1]]
        yield [*fields[:4], file, channel or "".join(fields[4:])]


def read_kaldi(folder: Path) -> Listing:
    files = {name: file_of(source, place) for place, name, source in _pairs(folder / "wav.scp")}
    if (segments := folder / "segments").exists():
        names, recording, start, end, file, channel = columns_of_rows(_segments(segments, files), 6)

        def place(row: int) -> str:
            return f"{segments}, utterance {names[row]}"

        times = Times(read_times(start, place, 0.0), read_times(end, place, np.inf))
        listing = Listing(file, {"id": names, "recording": recording, "channel": channel}, times)
    else:
        names, file, channel = columns_of_rows(((name, *source) for name, source in files.items()), 3)
        listing = Listing(file, {"id": names, "channel": channel})
    listing.first_channel = 0

    def column(values: dict[str, str]) -> np.ndarray:
        return as_text([values.get(name, "") for name in names.tolist()])

    for path in sorted([*folder.glob("text"), *folder.glob("utt2*")]):
        if path.is_file() and not path.suffix:
            values = {name: value for _, name, value in _pairs(path, path.name != "utt2spk")}
            listing.labels[path.name.removeprefix("utt2")] = column(values)
    if "spk" in listing.labels:
        listing.given["speaker"], listing.speakers_from = listing.labels.pop("spk"), ["utt2spk"]
    elif (folder / "spk2utt").exists():
        speakers = {name: spk for _, spk, listed in _pairs(folder / "spk2utt") for name in listed.split()}
        listing.given["speaker"], listing.speakers_from = column(speakers), ["spk2utt"]
    if "speaker" in listing.given and len(names) and (listing.given["speaker"] == "").all():
        raise InputError(
            f"{folder / listing.speakers_from[0]} lists none of the utterances, such as {names[0]}"
        )
    return listing
