"""What a source says about one utterance, before its audio has been looked at."""

import math
from typing import NamedTuple

from cpc_speech.model.errors import InputError

AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".sph", ".wv1")


class Entry(NamedTuple):
    """Text left empty is taken from the file's path."""

    file: str
    id: str = ""
    speaker: str = ""
    recording: str = ""
    start: float = 0.0
    end: float = math.inf
    in_samples: bool = False  # start and end count the file's own samples, not seconds


def is_audio(name: str) -> bool:
    return name.lower().endswith(AUDIO_SUFFIXES)


def stem(file: str) -> str:
    name = file.rpartition("/")[2]
    return name.rpartition(".")[0] or name


def parse_time(text: str, place: str) -> float:
    try:
        time = float(text.replace(",", "."))
    except ValueError:
        time = math.nan
    if not 0 <= time < math.inf:
        raise InputError(f"{place}: {text!r} is not a time")
    return time
