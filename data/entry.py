"""Reading the entries of users' lists: names of audio files and of columns, and times."""

import math
import re

from cpc_speech.model.errors import InputError

# Where one recording is there in several formats, the earliest of these is kept.
AUDIO_SUFFIXES = (
    *(".flac", ".wav", ".wave", ".sph", ".nist", ".wv1", ".aiff", ".aif", ".aifc", ".caf", ".au", ".w64"),
    *(".rf64", ".wv", ".ape", ".m4a", ".m4b", ".opus", ".ogg", ".oga", ".spx", ".webm", ".mka", ".aac"),
    *(".mp3", ".mp2", ".ac3", ".wma", ".amr", ".3gp", ".mp4", ".mkv", ".mov"),
)
CLOCK = re.compile(r"(?:(\d+):)?(\d+):([0-5]\d(?:\.\d+)?)")


def is_audio(name: str) -> bool:
    return name.lower().endswith(AUDIO_SUFFIXES)


def format_rank(file: str) -> int:
    """Lower for the format that is better to keep."""
    ranks = (rank for rank, suffix in enumerate(AUDIO_SUFFIXES) if file.lower().endswith(suffix))
    return next(ranks, len(AUDIO_SUFFIXES))


def stem(file: str) -> str:
    name = file.rpartition("/")[2]
    return name.rpartition(".")[0] or name


def plain_name(name: str) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", name).lower()


def words_of_name(name: str) -> set[str]:
    """`speakerAge` and `Speaker_age` both give speaker and age."""
    return {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def parse_time(text: str, place: str) -> float:
    """A number, with a point or a comma, or a clock time such as 1:02.5 in seconds."""
    number = text.replace(",", ".")
    try:
        time = float(number)
    except ValueError:
        clock = CLOCK.fullmatch(number)
        time = 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3]) if clock else math.nan
    if not 0 <= time < math.inf:
        raise InputError(f"{place}: {text!r} is not a time")
    return time
