"""Arrays of samples: checking, mixing down, resampling and rounding them."""

import math

import numpy as np
import soxr

from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import SAMPLE_RATE

MIXED = -1  # in place of a channel's number: the average of all channels
MIN_RATE = 4000
MAX_RATE = 768_000
MAX_CHANNELS = 1024
LOUDEST = 64.0  # full scale is 1; lossy decoders and normalised audio overshoot it, but not this far
BLOCK = 2048  # samples that share a scale at 16 bits
CHUNK = 2**18  # source samples converted at a time


def check_rate(rate: float) -> int:
    if not MIN_RATE <= rate <= MAX_RATE or rate != int(rate):
        raise InputError(f"a sample rate of {rate} Hz is not a whole number from {MIN_RATE} to {MAX_RATE}")
    return int(rate)


def check_samples(audio: np.ndarray) -> None:
    peak = np.abs(audio).max(initial=0)
    if not np.isfinite(peak):
        raise InputError("holds NaN or infinite samples")
    if peak > LOUDEST:
        raise InputError(f"has samples as large as {peak:.3g}, where full scale is 1: rescale it")


def select_channel(audio: np.ndarray, channel: int) -> np.ndarray:
    """One channel of `[samples, channels]`, or all of them for MIXED."""
    if channel >= audio.shape[1]:
        raise InputError(f"has no channel {channel}, counting from 0")
    return audio if channel == MIXED else audio[:, channel]


class Mixer:
    """Averages the channels of one recording, chunk by chunk. Channels that cancel are inverted first."""

    def __init__(self) -> None:
        self.products = np.zeros((1, 1))  # of each pair of channels, summed over the samples so far
        self.samples = 0

    def __call__(self, audio: np.ndarray) -> np.ndarray:
        """`[samples]` or `[samples, channels]` to `[samples]`."""
        try:
            check_samples(audio)
        except InputError as error:
            raise InputError(f"the audio {error}") from None
        if audio.ndim == 1 or audio.shape[1] == 1:
            return audio.reshape(-1)
        channels = audio.shape[1]
        if not 0 < channels <= MAX_CHANNELS:
            raise InputError(f"the audio has {channels} channels")
        if len(self.products) != channels:
            self.products = np.zeros((channels, channels))
            self.samples = 0
        self.products += audio.T @ audio
        self.samples += len(audio)

        weights = np.full(channels, 1 / channels, np.float32)
        if self._channels_cancel():
            loudest = self.products.diagonal().argmax()
            opposed = self.products[loudest] < 0
            weights[opposed != opposed[0]] *= -1  # the first channel keeps its sign
        return audio @ weights

    def _channels_cancel(self) -> bool:
        power_of_average = self.products.mean()
        power_of_channel = self.products.diagonal().mean()
        # Ordinary stereo can be out of phase for a moment, so a short stretch must cancel almost fully.
        share = 0.1 if self.samples >= 8000 else 1e-4
        return bool(power_of_average < share * power_of_channel)


def to_model_rate(audio: np.ndarray, rate: int) -> np.ndarray:
    """Mix `[samples]` or `[samples, channels]` down and resample it."""
    rate = check_rate(rate)
    mono = Mixer()(audio)
    if rate == SAMPLE_RATE:
        return mono
    return soxr.resample(mono, rate, SAMPLE_RATE)[: len(mono) * SAMPLE_RATE // rate]


def to_16_bits(audio: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Blocks of int16 and a scale for each: nothing clips, and 16-bit audio comes back exactly."""
    blocks = np.zeros((math.ceil(len(audio) / BLOCK), BLOCK), np.float32)
    blocks.reshape(-1)[: len(audio)] = audio
    least_scales = np.maximum(blocks.max(1).astype(float) / 32767, blocks.min(1) / -32768).clip(min=2.0**-60)
    # Powers of two, since multiplying by them rounds nothing.
    scales = np.exp2(np.ceil(np.log2(least_scales))).astype(np.float32)[:, None]
    return np.rint(blocks / scales).astype(np.int16), scales
