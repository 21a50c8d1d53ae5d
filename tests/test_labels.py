"""What `finetune` makes of a column, and what `predict` says about its references."""

import shutil
from pathlib import Path

import pytest

from cpc_speech.api import load_finetuned
from cpc_speech.model.recogniser import LabelHead
from tests.helpers import (
    TINY,
    finished,
    for_finetuning,
    launched,
    talkative_heads,
    torchrun,
    write_audio,
    write_corpus,
)
from tests.test_corpora import write

QUICK = [*for_finetuning(TINY), "finetune.width=8", "finetune.layers=0", "max_steps=1"]
TEXTS = ["ab", "ba", "a b", "b a", "ab a", "ba b"]


def manifest(name, texts, column="text", folder="corpus"):
    files = write_corpus(folder, speakers=2, each=3, seconds=0.5)
    rows = (f"{file}\t{text}\n" for file, text in zip(files, texts, strict=True))
    return "corpus=" + write(name, f"path\t{column}\n" + "".join(rows))


def symbols(run=1):
    return "".join(load_finetuned(f"logs/{run}").vocabulary.symbols)


def test_the_corpus_own_name_for_transcripts_trains_characters(cpc):
    cpc("finetune", *QUICK, manifest("a.tsv", TEXTS, "sentence"), "label=sentence")
    assert symbols() == " ab"
    out = cpc("predict", "checkpoint=1", manifest("b.tsv", TEXTS, "transcription"), "out=out").out
    assert "Scored 6 utterances" in out and "Error in characters" in out


@pytest.mark.parametrize(
    ("texts", "words", "message"),
    [
        (TEXTS, ["label=said"], "6 classes for 6 utterances"),
        (TEXTS, ["label=said", "finetune.targets=classes"], "6 classes for 6 utterances"),
        (["a b a", "b a b"] * 3, ["label=said"], "Set finetune.targets"),
        (TEXTS, ["label=text"], "set data.text_column to a column of the manifest. Its columns are: said"),
    ],
)
def test_sentences_are_not_classes(refused, texts, words, message):
    assert message in refused("finetune", *QUICK, manifest("a.tsv", texts, "said"), *words)


def test_transcripts_serve_valid_corpus_and_spare_the_noise(cpc):
    for folder, seconds, text in (("a", 0.5, "ab"), ("b", 0.6, "cd")):
        files = write_corpus(folder, speakers=1, each=3, seconds=seconds)
        write(f"{folder}.txt", "".join(f"{file} {text}\n" for file in files))
    write_audio("noise/hum.wav", 2)
    words = ["corpus=a", "valid_corpus=b", "augment.noise_corpus=noise", "data.transcripts=[a.txt, b.txt]"]
    cpc("finetune", *QUICK, *words, "label=text", "augment.noise_snr=5")
    assert symbols() == "abcd"


def test_invisible_characters_are_no_symbols_unless_they_spell(cpc):
    marked = [
        "\u200fa \u200bb\ufeff",
        "a\u00adb\u200d",
        "\u202bb\u200ca\u202c",
        "\u200b",
        "e\u200e\u0301",
        "b",
    ]
    err = cpc("finetune", *QUICK, manifest("a.tsv", marked), "label=text").err
    assert symbols() == " ab\u00e9" and "1 utterances whose text is empty" in err
    persian, malayalam = "\u0645\u06cc\u200c\u0631\u0648\u0645", "\u0d28\u0d4d\u200d"
    cpc("finetune", *QUICK, manifest("a.tsv", [persian, malayalam] * 3), "label=text")
    assert set(symbols(2)) == set(persian + malayalam)


@pytest.fixture
def predict(cpc):
    with talkative_heads():
        cpc("finetune", *QUICK, manifest("train.tsv", TEXTS), "label=text")
    return lambda corpus, **options: cpc("predict", "checkpoint=1", corpus, "out=out", **options)


def test_predict_says_what_its_score_leaves_out_or_cannot_reach(predict):
    assert not predict("corpus=train.tsv").err
    out, err = predict(manifest("a.tsv", ["", "\u200b", *TEXTS[2:]]))
    assert "2 of 6 utterances are not scored" in err and "s0u0, s0u1" in err and "Scored 4 utterances" in out
    err = predict(manifest("a.tsv", [text.upper() for text in TEXTS])).err
    assert "cannot write 14 of the references' 14 characters" in err and "other letter case" in err
    assert "data.transcripts" in predict("corpus=corpus").out


def test_predict_warns_of_empty_predictions(predict, monkeypatch):
    monkeypatch.setattr(LabelHead, "decode", lambda *_: "")
    assert "6 of 6 predictions are empty" in predict("corpus=train.tsv").err


def test_predict_keeps_another_corpus_predictions(predict):
    predict("corpus=corpus")
    before = Path("out/predictions.tsv").read_bytes()
    write_corpus("namesakes", speakers=2, each=3, seconds=0.7)
    for other in ("namesakes", "corpus/s0"):
        assert "choose another out" in predict(f"corpus={other}", status=1).err
    assert Path("out/predictions.tsv").read_bytes() == before

    shutil.move("corpus", "moved")
    write_audio("moved/s0/new.wav", 0.5, seed=9)
    predict("corpus=moved")
    assert len(Path("out/predictions.tsv").read_text().splitlines()) == 7


@pytest.mark.slow
def test_predict_under_torchrun(predict):
    with launched(
        "predict", "with", "checkpoint=1", "corpus=train.tsv", "out=out", runner=torchrun()
    ) as process:
        assert finished(process).count("Scored 6 utterances") == 1
