"""Audio in: any format, rate and channel count becomes mono float32 at the model's rate."""

import math
from os import PathLike

import numpy as np
import soundfile
import soxr

from .errors import InputError
from .settings import SAMPLE_RATE

# Audio decoded either side of a span, so that the resampler and lossy decoders have settled.
MARGIN_SECONDS = 0.05
MP3_LEAD_FRAMES = 12 * 1152


class AudioError(InputError):
    def __init__(self, file: str | PathLike[str], reason: str) -> None:
        super().__init__(f"{file}: {reason}")
        self.reason = reason


def to_model_rate(audio: np.ndarray, rate: int) -> np.ndarray:
    """Mix `[samples]` or `[samples, channels]` down and resample it."""
    if audio.ndim == 2:
        channels = audio.shape[1]
        audio = audio[:, 0] if channels == 1 else audio @ np.full(channels, 1 / channels, np.float32)
    if rate == SAMPLE_RATE:
        return audio
    return soxr.resample(audio, rate, SAMPLE_RATE)[: len(audio) * SAMPLE_RATE // rate]


def read_audio(file: str | PathLike[str], start: int = 0, end: int | None = None) -> np.ndarray:
    """Return samples `start:end`, counted at the model's rate, decoding little more than those."""
    try:
        with soundfile.SoundFile(file) as sound:
            rate = sound.samplerate
            if end is None:
                end = sound.frames * SAMPLE_RATE // rate
            margin = 0 if rate == SAMPLE_RATE else math.ceil(MARGIN_SECONDS * rate)
            lead = margin + (MP3_LEAD_FRAMES if sound.format == "MP3" else 0)
            # Begin where a source sample and a resampled one coincide.
            period = rate // math.gcd(rate, SAMPLE_RATE)
            first = max(0, start * rate // SAMPLE_RATE - lead) // period * period
            if first:
                sound.seek(first)
            source = sound.read(-(-end * rate // SAMPLE_RATE) + margin - first, dtype="float32")
    except soundfile.LibsndfileError as error:
        raise AudioError(file, f"unreadable or truncated ({error.error_string.strip(' .')})") from None
    skipped = first * SAMPLE_RATE // rate
    audio = to_model_rate(source, rate)[start - skipped : end - skipped]
    if len(audio) < end - start:
        raise AudioError(file, "truncated (it ends before its header says)")
    if not np.isfinite(audio).all():
        raise AudioError(file, "holds NaN or infinite samples")
    return audio
