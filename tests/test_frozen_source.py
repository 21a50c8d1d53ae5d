"""`finetune` of a head alone, on a source of features that is not one of our models."""

import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from cpc_speech.api import load_finetuned
from cpc_speech.model.objectives.supervised import Supervised
from tests.helpers import (
    SMALL_HEAD,
    read,
    same,
    save_waveform_model,
    weights,
    write_corpus,
    write_transcripts,
)
from tests.test_finetune import HEAD, labelled  # noqa: F401


@pytest.fixture
def words():
    return [*write_transcripts(write_corpus()), *SMALL_HEAD, "data.cache_dir=cache"]


def test_a_head_on_mfcc_learns_to_transcribe(cpc, labelled):  # noqa: F811
    cpc("finetune", "checkpoint=mfcc", labelled, *HEAD, "label=text", "max_steps=120", "learning_rate=5e-3")
    assert read(1, "run")["result"] < 0.3
    assert "Scored 48 utterances" in cpc("predict", "checkpoint=1", labelled, "out=out").out


def test_predict_hears_what_training_heard_and_notices_another_source(cpc, refused, words, monkeypatch):
    save_waveform_model()
    batches = []
    forward = Supervised.forward
    monkeypatch.setattr(Supervised, "forward", lambda self, x: batches.append(x) or forward(self, x))
    cpc("finetune", "checkpoint=hf:model", "layer=1", *words, "max_steps=2")
    batch = batches[-1]
    computed = load_finetuned("logs/1").network.hidden(batch.audio[:1])
    np.testing.assert_allclose(batch.features[:1].float(), computed, atol=2e-3)

    assert "only a head on hf:model" in refused("extract", "checkpoint=1", "corpus=texts.csv", "out=out")
    assert "only a head on" in refused("train", "init_from=1")
    torch.manual_seed(1)
    save_waveform_model()
    assert "hf:model has changed" in refused("predict", "checkpoint=1", "corpus=texts.csv", "out=out")
    assert not Path("out/predictions.tsv").exists()


def test_it_resumes_bit_for_bit(cpc, words, stop_after):
    cpc("finetune", "checkpoint=logmel", *words, "max_steps=6")
    stop_after(3, signal.SIGTERM)
    assert "Computing" not in cpc("finetune", "checkpoint=logmel", *words, "max_steps=6", status=143).out
    cpc("finetune", "resume=2")
    assert same(weights(1), weights(3))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["checkpoint=mfcc", "augment.speed=0.1"], "stays frozen"),
        (["checkpoint=mfcc", "finetune.frozen=false"], "stays frozen"),
        (["checkpoint=mfcc", "student.width=8"], "does not use student.width"),
        (["checkpoint=pretrained", "layer=context"], "does not use layer"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(refused, words, given, message):
    assert message in refused("finetune", *words, *given)
