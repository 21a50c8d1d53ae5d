"""Audio in: any format, rate and channel count becomes mono float32 at the model's rate.

libsndfile reads the files whose header gives their exact length, a window at a time (`exact`). FFmpeg
decodes all others from their start, and their length is what decodes (`compressed`).
"""

from cpc_speech.model.audio.compressed import estimate_seconds
from cpc_speech.model.audio.errors import AudioError, File
from cpc_speech.model.audio.exact import MAX_MISSING_SECONDS, Header, can_seek, read_header
from cpc_speech.model.audio.flaws import FLAW_REASONS, Flaw, find_flaw
from cpc_speech.model.audio.reading import Decoder, read_audio
from cpc_speech.model.audio.samples import (
    BLOCK,
    MIXED,
    Mixer,
    check_rate,
    check_samples,
    to_16_bits,
    to_model_rate,
)

__all__ = [
    "BLOCK",
    "FLAW_REASONS",
    "MAX_MISSING_SECONDS",
    "MIXED",
    "AudioError",
    "Decoder",
    "File",
    "Flaw",
    "Header",
    "Mixer",
    "can_seek",
    "check_rate",
    "check_samples",
    "estimate_seconds",
    "find_flaw",
    "read_audio",
    "read_header",
    "to_16_bits",
    "to_model_rate",
]
