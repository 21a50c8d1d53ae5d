"""Digital silence is neither trained on alone nor given units of its own."""

from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests.helpers import TINY, write_corpus

RANDOM = np.random.default_rng(0)
SILENCES = {
    "zeros": np.zeros(16000),
    "constant": np.full(16000, 0.25),
    "dither": RANDOM.integers(-1, 2, 16000).astype(np.int16),
    "a click": np.append(RANDOM.uniform(-0.3, 0.3, 320), np.zeros(15680)),
}


def write_clips(folder, audio, rate=16000):
    Path(folder).mkdir()
    for n in range(12):
        soundfile.write(f"{folder}/{n}.wav", audio, rate)


@pytest.mark.parametrize("rate", [16000, 8000])
@pytest.mark.parametrize("kind", SILENCES)
def test_a_corpus_of_silence_is_refused(refused, kind, rate):
    write_clips("corpus", SILENCES[kind], rate)
    assert "of the training audio is digital silence" in refused(
        "train", *TINY, "corpus=corpus", "max_steps=1"
    )


def test_silent_held_out_audio_is_refused(refused):
    write_corpus()
    write_clips("valid", SILENCES["zeros"])
    words = [*TINY, "corpus=corpus", "valid_corpus=valid", "max_steps=1"]
    assert "of the held-out audio is digital silence" in refused("train", *words)


def test_padded_clips_train_with_a_warning_and_quiet_ones_without(train):
    noise = np.random.default_rng(0).uniform(-1, 1, 16000)
    write_clips("padded", np.append(0.3 * noise[:4000], np.zeros(12000)))
    assert "digital silence" in train("corpus=padded", "max_steps=1").err
    write_clips("quiet", 3e-4 * noise)
    assert "digital silence" not in train("corpus=quiet", "max_steps=1").err


@pytest.mark.parametrize("standardise", [False, True])
def test_padding_takes_no_units(cpc, standardise):
    for file in write_corpus():
        padded = Path("padded", *file.parts[1:])
        padded.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(
            padded, np.append(soundfile.read(file, dtype="int16")[0], np.zeros(32000, np.int16)), 16000
        )
    words = ["checkpoint=mfcc", "units.clusters=8", f"units.standardise={standardise}"]
    for corpus in ("corpus", "padded"):
        cpc("units", *words, f"corpus={corpus}", f"out={corpus}-units")

    plain, padded = (np.load(f"{corpus}-units/centroids.npy") for corpus in ("corpus", "padded"))
    assert np.abs(padded - plain).max() < 0.5 * plain.std(0).max()
    lines = Path("padded-units/units.txt").read_text().splitlines()
    units = np.array([line.split("\t")[1].split() for line in lines], int)
    assert units.shape == (12, 300) and len(np.unique(units[:, :100])) == 8


def test_units_of_silence_alone_are_refused(refused):
    write_clips("corpus", SILENCES["zeros"])
    assert "digital silence" in refused("units", "checkpoint=mfcc", "corpus=corpus", "out=out")
