"""Audio is told apart by all of its content, and runs and models of older formats still know theirs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from cpc_speech.data.corpus import load_corpus
from tests.helpers import ROOT, same, weights, write_audio, write_corpus

FIXTURES = ROOT / "tests" / "fixtures"


def write_padded(folder, seed):
    """Clips whose names, sizes and middles are the same for every seed."""
    random = np.random.default_rng(seed)
    for speaker in range(3):
        Path(f"{folder}/s{speaker}").mkdir(parents=True, exist_ok=True)
        for n in range(4):
            audio = np.append(random.uniform(-0.3, 0.3, 7000), np.zeros(9000))
            soundfile.write(f"{folder}/s{speaker}/s{speaker}u{n}.wav", audio, 16000)


def result(folder, name):
    return json.loads(Path(folder, f"{name}.json").read_text())


def test_valid_corpus_removes_copies_and_no_other_audio(train):
    write_padded("corpus", 0)
    write_padded("valid", 1)
    shutil.copy("corpus/s0/s0u0.wav", "valid/s0/renamed.wav")
    out = train("corpus=corpus", "valid_corpus=valid", "max_steps=1").out
    assert "1 utterances are in valid_corpus too" in out
    assert len(weights(1)["seen"]) == 11


def test_utterances_with_the_same_bytes_are_all_kept(cpc, train):
    for n in range(6):
        write_audio(f"corpus/{n}.wav")
    assert "6 utterances" in train("corpus=corpus", "max_steps=1").out
    assert len(weights(1)["seen"]) == 1  # although one of the six is held out
    assert "Wrote 6 files" in cpc("extract", "checkpoint=1", "corpus=corpus", "out=out").out


def test_resume_refuses_other_audio(train, refused):
    write_padded("corpus", 0)
    train("corpus=corpus", "max_steps=1")
    write_padded("corpus", 1)
    assert "corpus has changed" in refused("train", "resume=1", "max_steps=2")


def test_extract_and_units_refuse_the_folder_of_other_audio(cpc, refused):
    write_padded("first", 0)
    write_padded("second", 1)
    cpc("extract", "checkpoint=mfcc", "corpus=first", "out=features")
    assert "other audio" in refused("extract", "checkpoint=mfcc", "corpus=second", "out=features")
    np.save("codebook.npy", np.load("features/s0u0.npy")[:4])
    words = ["checkpoint=mfcc", "units.codebook=codebook.npy", "out=units"]
    cpc("units", *words, "corpus=first")
    assert "another corpus's units" in refused("units", *words, "corpus=second")


def write_phones():
    phones = [
        f"s{speaker}u{n} 1 {at / 10} 0.1 {'ab'[n % 2] if at % 2 else 'x'}\n"
        for speaker in range(3)
        for n in range(4)
        for at in range(10)
    ]
    Path("phones.ctm").write_text("".join(phones))


@pytest.mark.parametrize(("command", "source"), [("abx", "mfcc"), ("probe", FIXTURES / "format-1/run")])
def test_cached_baseline_scores_follow_the_audio(cpc, command, source):
    write_phones()

    def scores(cache):
        words = [f"checkpoint={source}", "corpus=corpus", "phones=phones.ctm", "out=out"]
        cpc(command, *words, f"data.cache_dir={cache}")
        return result("out", command)

    write_padded("corpus", 0)
    before = scores("cache")
    write_padded("corpus", 1)
    assert before != scores("cache") == scores("empty-cache")


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_run_keeps_its_corpus_however_often_it_is_resumed(cpc, version):
    shutil.copytree(FIXTURES / f"format-{version}/run", "logs/1")
    write_corpus()
    cpc("train", "resume=1", "corpus=corpus", "max_steps=5")
    cpc("train", "resume=2", "max_steps=6")

    # Such a file was skipped then, so the run must not take it up now.
    short = write_audio("corpus/s0/short.wav", seed=7)
    short.write_bytes(short.read_bytes()[:-800])
    assert "short.wav: truncated" in cpc("train", "resume=1", "corpus=corpus", "max_steps=5").err
    cpc("train", "resume=4", "max_steps=6")
    assert same(weights(3), weights(5))


def test_an_older_run_goes_on_with_a_joined_file_that_it_trained_on():
    """Such a file was read up to the join, and new runs skip it."""
    write_corpus()
    joined = write_audio("corpus/s0/joined.flac", seed=7)
    joined.write_bytes(joined.read_bytes() * 2)
    assert "joined" not in load_corpus("corpus").table.id.tolist()
    table = load_corpus("corpus", legacy=True).table
    assert len(table.read(table.id.tolist().index("joined"))) == 16000


def test_seen_keys_of_older_and_newer_models_both_count(cpc):
    write_corpus()
    for speaker in range(3):
        for n in range(4):
            write_audio(f"more/s{speaker}/more-s{speaker}u{n}.wav", seed=1000 + 4 * speaker + n)
    old = FIXTURES / "format-1/run"

    def heard(checkpoint, corpus):
        cpc("probe", f"checkpoint={checkpoint}", f"corpus={corpus}", "probe.baselines=false", "out=out")
        return result("out", "probe")["probes"]["verification_eer"]["heard_in_pretraining"]

    assert heard(old, "corpus") == pytest.approx(11 / 12)
    assert heard(old, "more") == 0
    cpc("train", f"{old}/config.json", f"init_from={old}", "corpus=more", "max_steps=1", "log_dir=runs")
    for corpus in ("corpus", "more"):
        assert heard("runs/1", corpus) == pytest.approx(11 / 12)
