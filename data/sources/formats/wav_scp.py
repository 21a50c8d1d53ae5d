"""The entries of Kaldi's wav.scp. A command is read to find the file that it converts, and never run."""

import re
from typing import NamedTuple

from cpc_speech.model.errors import InputError

FILE = r"""\s+(?P<file>"[^"$`]+"|'[^']+'|-|[^-\s|;&$`<>][^\s|;&$`<>]*)"""
STANDARD_INPUT = ("-", "pipe:", "pipe:0", "/dev/stdin")
# The options below choose a format, a rate or a channel. Any other may change the audio.
FLAC_OPTIONS = r"(?:\s+(?:-[cdsf]+|--(?:stdout|decode|silent|totally-silent|force)))*"
SPH2PIPE_OPTION = r"\s+-f\s+(?:wav|rif)|\s+-p"
SOX_OPTIONS = (
    r"(?:\s+(?:-[tre]\s*[\w.-]+|-b\s*\d+|-c\s*1|-[qRDGsL]|-V\d?"
    r"|--(?:type|rate|bits|encoding)[ =][\w.-]+|--channels[ =]1))*"
)
SOX_EFFECTS = (
    r"(?:\s+(?:remix\s+(?:(?P<from_one>[1-9]\d*)|-)|rate(?:\s+-\w)*\s+[\d.]+k?|channels\s+1|dither))*"
)
FFMPEG_OPTION = (
    r"\s+-(?:v|loglevel|threads|f|ar|ab|acodec|c:a|sample_fmt)\s+\w+|\s+-ac\s+1"
    r"|\s+-(?:y|vn|nostdin|nostats|hide_banner)"
)
FFMPEG_CHANNEL = r"""\s+(?:-map_channel\s+0\.0\.|-af\s+["']pan=(?:mono|1c)\|c0=c)(?P<from_zero>\d+)["']?"""
CONVERSIONS = [
    re.compile(rf"\s*(?:\S*/)?{command}(?:\s+2>\s*/dev/null)?\s*\|")
    for command in (
        rf"cat{FILE}",
        rf"flac{FLAC_OPTIONS}{FILE}{FLAC_OPTIONS}",
        rf"sph2pipe(?:{SPH2PIPE_OPTION}|\s+-c\s*(?P<from_one>[12]))*{FILE}(?:{SPH2PIPE_OPTION})*",
        rf"sph2pipe{FILE}(?:{SPH2PIPE_OPTION}|\s+-c\s*(?P<from_one>[12]))*",
        rf"sox{SOX_OPTIONS}{FILE}{SOX_OPTIONS}\s+-{SOX_EFFECTS}",
        rf"ffmpeg(?:{FFMPEG_OPTION})*\s+-i{FILE}(?:{FFMPEG_OPTION}|{FFMPEG_CHANNEL})*\s+(?:-|pipe:1?)",
    )
]
MIXES_CHANNELS = re.compile(r"sox\s.*(-c\s*1|channels[ =]1|remix\s+-)|ffmpeg\s.*-ac\s+1")
PICKS_CHANNEL = re.compile(r"\s(-map_channel|-af|remix)\s")


class AudioSource(NamedTuple):
    file: str
    channel: str  # from 0, or "" for all


def read_entry(entry: str, place: str) -> AudioSource:
    """The audio that a line of wav.scp stands for, after its id."""
    if re.search(r"\.ark:\d+$", entry):
        raise InputError(f"{place}: audio inside an .ark is not read. Write it out with wav-copy")
    if not entry.endswith("|"):
        return AudioSource(entry, "")
    source = _read_pipeline(entry)
    if source is None:
        raise InputError(
            f"{place}: commands are never run, and `{entry}` is not a plain conversion of one file "
            "by flac, sph2pipe, sox or ffmpeg. List the audio file itself"
        )
    return source


def _read_pipeline(pipeline: str) -> AudioSource | None:
    """None unless the first command converts a file, and each later one converts what it is given."""
    file = channel = ""
    is_mono = False
    position = 0
    while position < len(pipeline):
        command = next(filter(None, (pattern.match(pipeline, position) for pattern in CONVERSIONS)), None)
        if command is None or len(PICKS_CHANNEL.findall(command[0])) > 1:
            return None
        is_first = position == 0
        if (command["file"] in STANDARD_INPUT) == is_first:
            return None
        if is_first:
            file = command["file"].strip("\"'")
        if not is_mono:
            channel = _channel(command)
            is_mono = bool(channel or MIXES_CHANNELS.search(command[0]))
        position = command.end()
    return AudioSource(file, channel)


def _channel(command: re.Match[str]) -> str:
    groups = command.groupdict()
    if groups.get("from_one"):
        return str(int(groups["from_one"]) - 1)
    return groups.get("from_zero") or ""
