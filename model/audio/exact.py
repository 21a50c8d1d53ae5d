"""Reading with libsndfile: uncompressed files and FLAC, in which any sample can be sought."""

import math
import os
import re
import stat
from typing import NamedTuple

import numpy as np
import soundfile

from cpc_speech.model.audio.compressed import UNKNOWN_FRAMES, estimate_seconds
from cpc_speech.model.audio.containers import UNKNOWN_SIZE
from cpc_speech.model.audio.errors import OVERLONG, TRUNCATED, AudioError, File, naming_file
from cpc_speech.model.audio.samples import CHUNK, check_rate, check_samples, select_channel, to_model_rate
from cpc_speech.model.settings import SAMPLE_RATE

QUIETEST = 2.0**-15
# A file that is cut short is read all the same if it lacks no more than both of these.
MAX_MISSING_SECONDS = 0.1
MAX_MISSING_SHARE = 0.1
# Audio decoded either side of a span, so that the resampler and lossy decoders have settled.
MARGIN_SECONDS = 0.05
MP3_LEAD_FRAMES = 12 * 1152

COMPRESSED_SUFFIXES = (".mp3", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".webm")
# libsndfile goes by the smaller of header and file, and says so only in its log.
LOGGED_SIZES = re.compile(r"(?m)^ *(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)")
LOGGED_ODDITY = re.compile(r"(?i)unknown chunk marker|have 0 marker|resynching|\(should be \d+\)")


class Header(NamedTuple):
    length: int  # at the model's rate
    rate: int
    channels: int


def _check_file(file: File) -> None:
    try:
        status = os.stat(file)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise AudioError(file, "missing") from None
    except OSError as error:
        raise AudioError(file, f"unreadable ({error.strerror})") from None
    if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
        raise AudioError(file, "not a regular file")
    if not status.st_size:
        raise AudioError(file, "empty")


def open_exact(file: File) -> soundfile.SoundFile | None:
    """The file, if its header counts its samples and any of them can be sought."""
    _check_file(file)
    if os.fspath(file).lower().endswith(COMPRESSED_SUFFIXES):
        return None
    try:
        sound = soundfile.SoundFile(file)
    except (soundfile.LibsndfileError, TypeError):  # the latter for .raw, which has no header
        return None
    lossy = sound.format == "OGG" or sound.subtype.startswith("MPEG")
    if not lossy and sound.seekable() and 0 < sound.frames < UNKNOWN_FRAMES:
        return sound
    sound.close()
    return None


def missing_seconds(file: File, sound: soundfile.SoundFile) -> float:
    """How much earlier the file ends than its header says."""
    seconds = sound.frames / sound.samplerate
    if sound.format == "NIST":  # libsndfile ignores its count of samples, and FFmpeg reads it
        missing = estimate_seconds(file) - seconds
        return missing if missing * sound.samplerate > 1 else 0
    sizes = [(int(stated), int(actual)) for stated, actual in LOGGED_SIZES.findall(sound.extra_info)]
    shares = [
        (stated - actual) / max(1, actual) for stated, actual in sizes if actual < stated < UNKNOWN_SIZE
    ]
    return seconds * max(shares, default=0)


def is_little(missing: float, seconds: float) -> bool:
    """Whether a file of `seconds` is worth using although it lacks its last `missing` seconds."""
    return missing <= min(MAX_MISSING_SECONDS, MAX_MISSING_SHARE * seconds)


def _bytes_per_sample(subtype: str) -> float | None:
    if subtype == "FLOAT":
        return 4
    if subtype == "DOUBLE":
        return 8
    bits = re.search(r"\d+", subtype)
    return int(bits[0]) / 8 if bits else None


def _check_size(file: File, sound: soundfile.SoundFile) -> None:
    if not is_little(missing_seconds(file, sound), sound.frames / sound.samplerate):
        raise AudioError(file, TRUNCATED)
    width = _bytes_per_sample(sound.subtype)
    if width and LOGGED_ODDITY.search(sound.extra_info):
        audio_bytes = sound.frames * sound.channels * width
        if os.path.getsize(file) > 1.25 * audio_bytes + 2**14:  # tags may follow, but are small beside it
            raise AudioError(file, OVERLONG)


def _check_scale(file: File, sound: soundfile.SoundFile) -> None:
    """Only floats can be wrongly scaled, and a quiet window of them would not show it."""
    blocks = sound.blocks(CHUNK, dtype="float32")
    peak = max(np.abs(block[np.isfinite(block)]).max(initial=0) for block in blocks)
    check_samples(np.array(peak))
    if 0 < peak < QUIETEST:
        raise AudioError(file, f"has no sample above {peak:.3g}, where full scale is 1: rescale it")


def read_header(file: File) -> Header | None:
    """None for a compressed file, whose length only decoding tells."""
    sound = open_exact(file)
    if sound is None:
        return None
    with sound, naming_file(file):
        rate = check_rate(sound.samplerate)
        _check_size(file, sound)
        if sound.subtype in ("FLOAT", "DOUBLE"):
            _check_scale(file, sound)
        return Header(sound.frames * SAMPLE_RATE // rate, rate, sound.channels)


def read_span(sound: soundfile.SoundFile, start: int, end: int, channel: int) -> np.ndarray:
    """Samples `start:end` at the model's rate, equal to that span of the whole file."""
    rate = check_rate(sound.samplerate)
    margin = 0 if rate == SAMPLE_RATE else math.ceil(MARGIN_SECONDS * rate)
    lead = margin + (MP3_LEAD_FRAMES if sound.format == "MP3" else 0)
    # Begin where a source sample and a resampled one coincide.
    period = rate // math.gcd(rate, SAMPLE_RATE)
    source_start = max(0, start * rate // SAMPLE_RATE - lead) // period * period
    source_end = math.ceil(end * rate / SAMPLE_RATE) + margin
    if source_start:
        sound.seek(source_start)
    source = sound.read(source_end - source_start, dtype="float32", always_2d=True)
    skipped = source_start * SAMPLE_RATE // rate
    return to_model_rate(select_channel(source, channel), rate)[start - skipped : end - skipped]


def can_seek(file: File, length: int) -> bool:
    """Whether libsndfile, which can seek, finds the same `length` in a compressed file as decoding did."""
    try:
        with soundfile.SoundFile(file) as sound:
            return sound.seekable() and sound.frames * SAMPLE_RATE // sound.samplerate == length
    except (soundfile.LibsndfileError, TypeError):
        return False
