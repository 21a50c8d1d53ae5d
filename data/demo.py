"""A small synthetic corpus: source-filter voices saying phone-like segments, with labels."""

import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import soundfile

from cpc_speech.configs.data import DataSettings
from cpc_speech.model.settings import FRAME, SAMPLE_RATE

SPEAKERS, RECORDINGS, UTTERANCES, WORDS = 12, 3, 4, 9
VOCABULARY, TIMBRE_TAPS, TIMBRE = 24, 16, 0.02
# Resonances in Hz, and how much of the source is voiced.
VOWELS = {
    "AA": ((730, 1090, 2440), 1.0),
    "EH": ((530, 1840, 2480), 1.0),
    "IY": ((270, 2290, 3010), 1.0),
    "OW": ((450, 850, 2400), 1.0),
    "UW": ((300, 870, 2240), 1.0),
}
CONSONANTS = {
    "M": ((250, 1200, 2100), 1.0),
    "R": ((350, 1300, 1600), 1.0),
    "Z": ((300, 4300, 5500), 0.5),
    "S": ((4500, 5500, 6300), 0.0),
    "SH": ((2200, 3000, 4200), 0.0),
}
PHONES = VOWELS | CONSONANTS


def demo_corpus(settings: DataSettings) -> Path:
    """The folder of the corpus, made on first use. Its labels are in `phones.ctm` there."""
    cache = settings.cache
    version = settings.demo_version
    folder = cache / f"demo-{version}"
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            _synthesise(Path(scratch, "demo"), np.random.default_rng(0), version)
            with suppress(OSError):  # another launch got there first
                Path(scratch, "demo").rename(folder)
    return folder


def _synthesise(folder: Path, random: np.random.Generator, version: int) -> None:
    words = [[str(random.choice(list(kind))) for kind in (CONSONANTS, VOWELS) * 2] for _ in range(VOCABULARY)]
    labels = []
    for speaker in range(SPEAKERS):
        pitch, tract, tilt = random.uniform((90, 0.85, 0.6), (250, 1.15, 0.95))
        timbre = random.standard_normal(TIMBRE_TAPS)  # a colouring of this voice alone
        if version:  # voices so alike that telling them apart takes learning
            pitch, tract, tilt = 160 + (pitch - 170) / 4, 1 + (tract - 1) / 2, 0.8
            timbre = TIMBRE * timbre + (np.arange(TIMBRE_TAPS) == TIMBRE_TAPS // 2)
        for recording in range(RECORDINGS):
            place = folder / f"voice{speaker:02d}" / f"take{recording}"
            place.mkdir(parents=True)
            hiss, gain = random.uniform((0.001, 0.06), (0.0015, 0.08))
            for number in range(UTTERANCES):
                name = f"voice{speaker:02d}-take{recording}-{number}"
                phones = [
                    "SIL",
                    *(p for w in random.integers(VOCABULARY, size=WORDS) for p in words[w]),
                    "SIL",
                ]
                frames = random.integers(6, 15, len(phones))
                speech = np.convolve(_speak(phones, frames, pitch, tract, tilt, random), timbre, "same")
                audio = gain * speech / speech.std() + hiss * random.standard_normal(len(speech))
                soundfile.write(place / f"{name}.flac", audio.clip(-1, 1), SAMPLE_RATE)
                labels += [
                    f"{name} 1 {(end - count) / 100:.2f} {count / 100:.2f} {phone}\n"
                    for phone, count, end in zip(phones, frames, frames.cumsum(), strict=True)
                ]
    (folder / "phones.ctm").write_text("".join(labels))


def _speak(
    phones: list[str],
    frames: np.ndarray,
    pitch: float,
    tract: float,
    tilt: float,
    random: np.random.Generator,
) -> np.ndarray:
    from scipy.signal import lfilter  # slow to import, and needed once

    time = np.arange(frames.sum() * FRAME) / SAMPLE_RATE
    melody = pitch * (1 + 0.08 * np.sin(2 * np.pi * (random.uniform(0.4, 1) * time + random.random())))
    pulses = lfilter([1], [1, -tilt], np.diff(np.floor(melody.cumsum() / SAMPLE_RATE), prepend=0))
    voice = (pulses - pulses.mean()) / pulses.std()
    segments = np.split(voice, frames.cumsum()[:-1] * FRAME)
    for at, phone in enumerate(phones):
        if phone == "SIL":
            segments[at] = np.zeros_like(segments[at])
            continue
        resonances, voiced = PHONES[phone]
        sound = voiced * segments[at] + (1.02 - voiced) * random.standard_normal(len(segments[at]))
        for hertz in resonances:
            radius = np.exp(-np.pi * (60 + 0.04 * hertz) / SAMPLE_RATE)
            angle = 2 * np.pi * hertz * tract / SAMPLE_RATE
            sound = lfilter([1], [1, -2 * radius * np.cos(angle), radius**2], sound)
        fade = np.minimum(np.arange(len(sound)), np.arange(len(sound))[::-1]).clip(max=80) / 80
        segments[at] = sound / sound.std() * fade * (1 if phone in VOWELS else 0.4)
    return np.concatenate(segments)
