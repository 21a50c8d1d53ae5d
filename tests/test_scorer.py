"""The scorer behind the published figures, on features whose scores are known or given by `abx`."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import scorer
from tests.helpers import ROOT, read, write_audio

IDS = [f"{speaker}-{chapter}-0" for speaker in range(3) for chapter in range(2)]


def write_features(noise):
    """Each utterance has 20 phones of 50 ms, and each phone has its own direction."""
    random = np.random.default_rng(0)
    Path("features").mkdir()
    lines = []
    for name in IDS:
        phones = np.resize([0, 1, 0, 2, 0, 3], 20)  # no repeats, which warping could not tell apart
        lines += [f"{name} 1 {n / 20:.2f} 0.05 {'abde'[phone]}" for n, phone in enumerate(phones)]
        frames = np.eye(4)[phones].repeat(5, 0) + noise * random.standard_normal((100, 4))
        np.save(f"features/{name}.npy", frames)
    Path("phones.ctm").write_text("\n".join(lines))
    return scorer.read_ctm(Path("phones.ctm"))


def test_perfect_features_score_perfectly():
    alignments = write_features(noise=0)
    assert scorer.score(alignments, Path("features"), None) == {
        "abx_within": 0,
        "abx_across": 0,
        "phone": 100,
    }


def test_noisy_features_score_as_in_the_abx_command(cpc):
    scores = scorer.score(write_features(noise=1), Path("features"), None)
    for seed, name in enumerate(IDS):
        write_audio(f"corpus/{name[0]}/{name}.wav", seed=seed)
    cpc("abx", "features=features", "corpus=corpus", "phones=phones.ctm")
    for condition, error in read(1, "abx")["errors"]["model"].items():
        assert 0.05 < error < 0.45
        assert scores[f"abx_{condition}"] == pytest.approx(100 * error, abs=0.01)
    assert 25 < scores["phone"] < 90


def test_the_speaker_probe_is_tested_on_utterances_that_it_was_not_fitted_on():
    noise = 0.01 * np.random.default_rng(0).standard_normal((len(IDS), 70, 3))
    by_speaker = {name: np.eye(3)[int(name[0])] + noise[number] for number, name in enumerate(IDS)}
    assert scorer.speaker_accuracy(by_speaker) == 1
    # The first and the last utterance are tested. The first now sounds like speaker 1.
    assert scorer.speaker_accuracy(by_speaker | {IDS[0]: by_speaker[IDS[2]]}) == 0.5


def test_the_equal_error_rate_leaves_out_pairs_from_one_chapter():
    degrees = {"a-1-0": 0, "a-1-1": 80, "a-2-0": 40, "b-3-0": 130, "b-4-0": 140}
    radians = {name: np.radians(angle) for name, angle in degrees.items()}
    vectors = {name: np.array([np.cos(angle), np.sin(angle)]) for name, angle in radians.items()}
    # Targets are at most 40 degrees apart, but for the 80 within chapter 1. Impostors are 50 or more.
    assert scorer.equal_error_rate(vectors) == 0
    # As a trial, that pair is missed, or else two of the six impostors are accepted.
    vectors["a-5-0"] = vectors.pop("a-1-1")
    assert scorer.equal_error_rate(vectors) == pytest.approx(1 / 4)


def test_the_program_stands_alone_and_refuses_missing_features():
    write_features(noise=0)
    Path(f"features/{IDS[1]}.npy").unlink()
    command = [sys.executable, ROOT / "benchmarks/scorer.py", "phones.ctm", "--features", "features"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, f"features has no {IDS[1]}.npy\n")
