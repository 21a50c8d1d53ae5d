import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from praatio import textgrid
from sklearn.metrics import roc_curve
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cpc_speech.data.phones import read_alignments
from cpc_speech.validation.probes.verification import equal_error_rate
from tests.helpers import SPEECH, curve, needs_speech, read, table_of, write_audio, write_corpus

QUICK = ["probe.max_frames=6000"]


def test_probe_scores_beside_baselines_and_names_its_model(cpc, trained):
    out = cpc("probe", f"checkpoint={trained}", *QUICK, "probe.decoder_steps=200").out
    report = read(1, "probe")
    probes = report["probes"]
    assert list(probes) == [
        "speaker",
        "speaker_pooled",
        "speaker_recording",
        "speaker_recording_pooled",
        "phone",
        "verification_eer",
    ]
    for name, row in probes.items():
        assert f"{100 * row['chance']:.1f}" in out and 0.8 < row["heard_in_pretraining"] <= 1
        for source in ("model", "untrained", "logmel", "mfcc"):
            assert row[source]["low"] <= row[source]["value"] <= row[source]["high"]
            assert (row[source]["value"] > row["chance"]) != (name == "verification_eer")
    assert read(1, "info")["model"]["file"] == str(trained / "best.safetensors") and "model" not in read(
        1, "config"
    )
    assert curve(1, "probe.phone") == {300: probes["phone"]["model"]["value"]}
    assert 0 < report["decoder"]["l1"] < 2.5 and 0 < report["decoder"]["spectral_convergence"] < 1
    assert {"tsne.png", "confusion-phone.png", "decoder-0.png"} <= {
        path.name for path in Path("logs/1").iterdir()
    }
    assert "Decoder/0_rebuilt" in EventAccumulator("logs/1/tensorboard").Reload().Tags()["audio"]


def test_shuffled_labels_score_at_chance(cpc, trained):
    cpc("probe", f"checkpoint={trained}", *QUICK, "probe.shuffle_labels=true", "probe.baselines=false")
    for name in ("speaker", "speaker_recording", "phone", "verification_eer"):
        row = read(1, "probe")["probes"][name]
        assert row["model"]["value"] == pytest.approx(row["chance"], abs=0.06) and "mfcc" not in row


def test_given_splits_and_trials(cpc, refused, trained):
    held = [line.split()[0] for line in (trained / "held_out.tsv").read_text().splitlines()]
    Path("test.txt").write_text("\n".join(held))
    Path("train.txt").write_text(
        "\n".join(
            f"voice{s:02d}-take0-{n}"
            for s in range(12)
            for n in range(4)
            if f"voice{s:02d}-take0-{n}" not in held
        )
    )
    Path("trials.txt").write_text(
        "1 voice00/take0/voice00-take0-0.wav voice00/take1/voice00-take1-0.wav\n"
        "voice00-take0-0 voice01-take0-0 nontarget\n"
    )
    words = [f"checkpoint={trained}", *QUICK, "probe.baselines=false", "probe.test_split=test.txt"]
    cpc("probe", *words, "probe.train_split=train.txt", "probe.trials=trials.txt")
    probes = read(1, "probe")["probes"]
    assert [
        (probes[n]["test_utterances"], probes[n]["heard_in_pretraining"]) for n in ("speaker", "phone")
    ] == [(len(held), 0)] * 2
    assert probes["verification_eer"]["test_utterances"] == 3
    assert "both list" in refused("probe", *words, "probe.train_split=test.txt")
    Path("trials.txt").write_text("1 nobody voice00-take0-0\n")
    assert "line 1: nobody" in refused("probe", *words, "probe.trials=trials.txt")


def test_speakers_with_one_utterance_are_not_tested(cpc, refused, trained):
    write_corpus(each=1)
    assert "nothing to probe" in refused("probe", f"checkpoint={trained}", "corpus=corpus")
    write_audio("corpus/s0/more.wav")
    assert (
        "2 speakers have one utterance"
        in cpc("probe", f"checkpoint={trained}", "corpus=corpus", "probe.baselines=false").out
    )
    assert read(1, "probe")["probes"]["speaker"]["test_utterances"] == 1


def test_the_three_label_formats_agree():
    table = table_of(write_audio("u.wav", 0.1))
    Path("a.ctm").write_bytes("\ufeff;; note\r\nu 1 0.03 0.07 7 0.9\r\n\r\nu 1 0 0.03 5\r\n".encode())
    Path("a.txt").write_text("u 5 5 5 7 7 7 7 7 7 7\n")
    grid = textgrid.Textgrid()
    grid.addTier(textgrid.IntervalTier("words", [(0, 0.1, "a")]))
    grid.addTier(textgrid.IntervalTier("Phones", [(0, 0.03, "5"), (0.03, 0.1, "7")]))
    Path("grids/deep").mkdir(parents=True)
    grid.save("grids/deep/u.TextGrid", "long_textgrid", True)
    for source in ("a.ctm", "a.txt", "grids"):
        labels = read_alignments(Path(source), table)
        assert "".join(labels.names[number] for number in labels.frames("u", 10)) == "5557777777"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("other 1 0 1 A", "none of the corpus's utterances"),
        ("s0u0 1 0 2 A", "labels for 2 s but lasts 1 s"),
        ("s0u0 " + "1 " * 50, "end 50% of the way"),
        ("s0u0 1 A", "line 1: expected"),
    ],
)
def test_labels_that_do_not_match_are_refused(refused, trained, text, message):
    write_corpus()
    Path("phones.txt").write_text(text)
    assert message in refused("probe", f"checkpoint={trained}", "corpus=corpus", "phones=phones.txt")


def test_equal_error_rate_matches_the_roc_curve():
    random = np.random.default_rng(0)
    same = random.random(3000) < 0.3
    scores = (random.standard_normal(3000) + 1.5 * same).round(2)
    false_alarms, hits, _ = roc_curve(same, scores)
    order = scores.argsort()
    found = equal_error_rate(scores[order], same[order], np.ones(3000))
    assert found == pytest.approx(np.interp(0, false_alarms - (1 - hits), false_alarms), abs=1e-3)
    assert equal_error_rate(np.zeros(3000), same, np.ones(3000)) == 0.5


@pytest.mark.slow
@needs_speech
def test_probe_agrees_with_the_independent_scorer(cpc):
    corpus = f"corpus={SPEECH / 'dev-clean'}"
    cpc(
        "train",
        "streaming",
        corpus,
        "max_steps=200",
        "seed=0",
        "model.context_dim=96",
        "validation.figures=false",
    )
    cpc("extract", "checkpoint=1", corpus, "out=out")
    theirs = json.loads(
        subprocess.check_output([sys.executable, SPEECH.parent / "tools/score_features.py", "out"])
    )
    words = ["checkpoint=1", corpus, f"phones={SPEECH / 'phones.ctm'}", "probe.baselines=false"]
    cpc("probe", *words)
    Path("fifths.txt").write_text("\n".join(table_of(SPEECH).id[::5]))
    cpc("probe", *words, "probe.test_split=fifths.txt")
    for run, ours, name in [
        (3, "speaker", "speaker"),
        (2, "speaker_recording", "speaker_chapter"),
        (2, "phone", "phone"),
    ]:
        assert 100 * read(run, "probe")["probes"][ours]["model"]["value"] == pytest.approx(
            theirs[name], abs=2
        )
