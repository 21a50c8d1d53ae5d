"""Files that are cut or joined, and that the decoders would read short without an error."""

import os
from enum import IntEnum
from typing import BinaryIO

import soundfile

from cpc_speech.model.audio.compressed import estimate_seconds
from cpc_speech.model.audio.errors import OVERLONG, TRUNCATED, AudioError, File
from cpc_speech.model.audio.exact import is_little, missing_seconds, open_exact

from . import containers


class Flaw(IntEnum):
    """What is wrong with a file that can be read all the same."""

    NONE = 0
    END_MISSING = 1  # so little that the rest is used
    TRUNCATED = 2
    JOINED = 3  # another file follows, which cannot be read


FLAW_REASONS = {Flaw.END_MISSING: TRUNCATED, Flaw.TRUNCATED: TRUNCATED, Flaw.JOINED: OVERLONG}


def find_flaw(file: File) -> Flaw:
    """For a file that `read_header` has accepted."""
    sound = open_exact(file)
    try:
        with open(file, "rb") as content:
            size = os.fstat(content.fileno()).st_size
            stated = containers.stated_size(content, size)
            if stated and stated < size and containers.starts_a_file(content, stated):
                return Flaw.JOINED
            if sound is not None:
                return _flaw_of_exact(file, sound, content)
            if containers.ends_within_ogg_page(content, size):
                return Flaw.TRUNCATED
            return _flaw_of_compressed(file, size, stated or containers.least_size(content))
    except OSError as error:
        raise AudioError(file, f"unreadable ({error.strerror})") from None
    finally:
        if sound is not None:
            sound.close()


def _flaw_of_exact(file: File, sound: soundfile.SoundFile, content: BinaryIO) -> Flaw:
    if sound.format == "FLAC" and containers.count_flac_headers(content) > 1:
        return Flaw.JOINED
    return Flaw.END_MISSING if missing_seconds(file, sound) else Flaw.NONE


def _flaw_of_compressed(file: File, size: int, stated: int | None) -> Flaw:
    if stated is None or stated <= size:
        return Flaw.NONE
    seconds = estimate_seconds(file)
    missing = seconds * (stated - size) / size
    return Flaw.END_MISSING if seconds and is_little(missing, seconds) else Flaw.TRUNCATED
