"""Kaldi data directories. Commands in wav.scp are read, never run."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from cpc_speech.data.entry import Entry, parse_time
from cpc_speech.data.files import read_fields
from cpc_speech.model.errors import InputError

PLAIN_DECODER = re.compile(
    r"""(?:\S*/)?(?:flac(?:\s+(?:-[cds]+|--(?:stdout|decode|silent)))+|sph2pipe(?:\s+-f\s+(?:wav|rif)|\s+-p)+)
        \s+(?:"([^"$`]+)"|'([^']+)'|([^-\s|;&$`<>][^\s|;&$`<>]*))\s*\|""",
    re.VERBOSE,
)


def _pairs(path: Path) -> Iterator[tuple[str, str, str]]:
    for place, fields in read_fields(path, maxsplit=1):
        if len(fields) < 2:
            raise InputError(f"{place}: expected an id and a value, got {fields[0]!r}")
        yield place, fields[0], fields[1]


def _file_of(source: str, place: str) -> str:
    if not source.endswith("|"):
        return source
    if match := PLAIN_DECODER.fullmatch(source):
        return match[1] or match[2] or match[3]
    raise InputError(
        f"{place}: commands are never run, and `{source}` is not a plain `flac -c -d -s FILE |` "
        "or `sph2pipe -f wav FILE |`. List the audio file itself"
    )


def read_kaldi(folder: Path) -> Iterator[Entry]:
    files = {name: _file_of(source, place) for place, name, source in _pairs(folder / "wav.scp")}
    speakers = {}
    if (folder / "utt2spk").exists():
        speakers = {name: speaker for _, name, speaker in _pairs(folder / "utt2spk")}
    if not (folder / "segments").exists():
        yield from (Entry(file, name, speakers.get(name, "")) for name, file in files.items())
        return
    for place, fields in read_fields(folder / "segments"):
        if len(fields) != 4:
            raise InputError(f"{place}: expected utterance, recording, start and end")
        name, recording, start, end = fields
        if recording not in files:
            raise InputError(f"{place}: recording {recording!r} is not in wav.scp")
        stop = math.inf if end in ("-1", "-1.0") else parse_time(end, place)
        yield Entry(files[recording], name, speakers.get(name, ""), recording, parse_time(start, place), stop)
