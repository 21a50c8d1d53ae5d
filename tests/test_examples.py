"""The examples: a user's own objective and networks, and the two programs."""

import ast
import os
import re
import runpy
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from cpc_speech import api
from cpc_speech.configs.sources import RECIPES
from tests.helpers import (
    QUICK,
    ROOT,
    SMALL_HEAD,
    STUDENT,
    TINY,
    curve,
    finished,
    launched,
    read,
    same,
    torchrun,
    weights,
    write_corpus,
    write_transcripts,
)

EXAMPLES = ROOT / "examples"
OWN_LOSS = f"objective={EXAMPLES}/own_loss.py:PredictMels"
OWN_ENCODER = f"network={EXAMPLES}/own_encoder.py:GatedCPC"
OWN_STUDENT = f"network={EXAMPLES}/own_student.py:GatedStudent"
RECIPES_WITH_CPC = [name for name in RECIPES if "cpc" in api.load_config(name).stages]


def test_your_own_loss_resumes_bit_for_bit(train, cpc, refused, stop_after):
    words = [OWN_LOSS, "max_steps=30", "log_every=4", "precision=bf16"]
    train(*words)
    stop_after(13, signal.SIGTERM)
    train(*words, status=143)
    cpc("train", "resume=2")
    assert same(weights(1), weights(3)) and curve(1, "loss.train") == curve(3, "loss.train")
    assert curve(1, "loss.valid")[30] < curve(1, "loss.valid")[0] and curve(1, "loss.valid_of_the_mean")
    assert "no subclass of Objective called Mels" in refused("train", OWN_LOSS.replace("Predict", ""))
    assert "cannot be imported" in refused("train", "objective=nowhere:Loss")


@pytest.mark.slow
def test_your_own_loss_on_two_ranks_equals_one_accumulating(train):
    with launched("with", *TINY, OWN_LOSS, "max_steps=6", runner=torchrun()) as process:
        finished(process)
    train(OWN_LOSS, "max_steps=6", "optim.accumulate=2")
    torch.testing.assert_close(weights(1), weights(2), atol=1e-4, rtol=0)


@pytest.mark.parametrize("recipe", RECIPES_WITH_CPC)
def test_your_own_loss_and_encoder_train_in_every_recipe(train, recipe):
    write_corpus()
    train(recipe, "corpus=corpus", OWN_LOSS, "max_steps=2")
    train(recipe, "corpus=corpus", OWN_ENCODER, "stages=cpc", "max_steps=2")
    for run in (1, 2):
        assert curve(run, "gradient.cpc" if run == 1 else "gradient.encoder")[2] > 0
        assert curve(run, "loss.valid")[2] != curve(run, "loss.valid")[0]
    assert "parts.cpc.encoders.main.layers.2.weight" in weights(2)  # the example's LayerNorm


def test_your_own_encoder_teaches_a_student_and_extracts(train, cpc, refused):
    words = ["checkpoint=1", "corpus=corpus", "out=out"]
    write_corpus()
    train(*STUDENT, "corpus=corpus", OWN_ENCODER, "max_steps=3")
    assert "class GatedCPC" in refused("extract", *words)
    assert "Wrote 12 files" in cpc("extract", OWN_ENCODER, *words).out


def test_your_own_student_trains_extracts_and_is_fine_tuned(train, cpc, refused):
    files = write_corpus()
    train(*STUDENT, "corpus=corpus", OWN_STUDENT, "max_steps=6")
    words = ["checkpoint=1", "corpus=corpus", "out=out"]
    assert "class GatedStudent" in refused("extract", *words)
    cpc("extract", OWN_STUDENT, *words)
    own_class = runpy.run_path(EXAMPLES / "own_student.py")["GatedStudent"]
    model = api.load_model("logs/1", network=own_class)
    np.testing.assert_allclose(np.load("out/s0u0.npy"), model.features(files[0], layer="phones"), atol=1e-5)

    cpc("finetune", OWN_STUDENT, "checkpoint=1", *write_transcripts(files), *SMALL_HEAD, "max_steps=2")
    own_weight = "parts.student.body.convolutions.0.weight"
    assert not torch.equal(weights(1, "best")[own_weight], weights(2)[own_weight])
    assert "Scored 12" in cpc("predict", OWN_STUDENT, "checkpoint=2", "corpus=texts.csv", "out=texts").out


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_an_example_imports_only_public_names_and_importing_it_runs_nothing(path):
    imports = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
    ours = {node.module for node in imports if node.module.startswith("cpc_speech")}
    assert ours == {"cpc_speech.experiment" if path.stem == "sweep" else "cpc_speech.api"}
    runpy.run_path(path)
    assert not os.listdir()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "score"),
    [("train_and_probe", r"speaker: ([\d.]+)%, untrained [\d.]+%"), ("sweep", r"speaker accuracy: ([\d.]+)")],
    ids=["train_and_probe", "sweep"],
)
def test_the_example_programs_beat_chance(example, score):
    words = [*TINY[1:], *STUDENT[1:], "max_steps=6"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with launched(*words, runner=["-m"], program=f"examples.{example}", env=environment) as process:
        found = re.search(score, finished(process))
    accuracy = float(found[1]) / (100 if "%" in score else 1)
    assert 1 / 12 < accuracy <= 1  # the demo has 12 speakers


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_each_example_trains_on_each_recipe(cpc, recipe):
    write_corpus()
    words = [recipe, *QUICK, "corpus=corpus", "max_steps=3"]
    student = ["student.width=16", "student.layers=1"]
    stages = ["stages=distil", "teacher=mfcc"] if recipe == "distil" else ["stages=[cpc,student]"]
    cpc("train", *words, OWN_STUDENT, *stages, *student)
    assert "parts.student.body.convolutions.0.weight" in weights(1)
    cpc("train", *words, OWN_LOSS)
    cpc("train", *words, OWN_ENCODER, "stages=cpc")
    assert curve(2, "gradient.cpc")[3] > 0 and curve(3, "gradient.encoder")[3] > 0


def test_your_own_settings_are_typed_recorded_and_used(train, cpc, refused):
    write_corpus()
    words = ["corpus=corpus", OWN_LOSS, "max_steps=1"]
    train(*words)
    train(*words, "custom.ahead=9")
    assert [read(run, "config")["custom"] for run in (1, 2)] == [{"ahead": 3}, {"ahead": 9}]
    assert curve(1, "loss.valid") != curve(2, "loss.valid")
    assert "custom.ahead=9" in cpc("runs").out
    cpc("train", "resume=2", "max_steps=2")
    cpc("train", "logs/2/config.json")
    assert read(3, "config")["custom"] == {"ahead": 9} and same(weights(2), weights(4))

    assert "custom.ahead cannot change" in refused("train", "resume=2", "max_steps=3", "custom.ahead=2")
    assert "custom.ahead='far' should be a valid integer" in refused(
        "train", *TINY, *words, "custom.ahead=far"
    )
    assert "Did you mean custom.ahead" in refused("train", *TINY, *words, "custom.ahed=2")
    assert "no setting custom.ahead" in refused("train", *TINY, "custom.ahead=2")
    assert "does not use" in refused("abx", "checkpoint=1", "custom.ahead=2")


def test_a_networks_own_settings_go_with_its_weights_and_it_compares_with_a_stock_one(
    train, cpc, demo, three_parts
):
    train(*STUDENT, OWN_STUDENT, "custom.reach=1", "max_steps=6")
    assert weights(1)["parts.student.body.convolutions.0.weight"].shape[2] == 3
    cpc("train", "init_from=1", OWN_STUDENT, "max_steps=2", *QUICK)
    assert read(2, "config")["custom"] == {"reach": 1}
    cpc("abx", OWN_STUDENT, f"checkpoint=[2,{three_parts}]", "abx.max_group=2", "abx.max_x_speakers=1")
    assert len({row["across"] for row in read(3, "abx")["errors"].values()}) == 2


def test_your_source_file_is_kept_and_a_change_is_noticed_on_resume(train, cpc):
    write_corpus()
    source = (EXAMPLES / "own_loss.py").read_text()
    Path("mine.py").write_text(source)
    train("corpus=corpus", "objective=mine.py:PredictMels", "max_steps=1")
    assert "has changed" not in cpc("train", "resume=1", "max_steps=2").err
    Path("mine.py").write_text(source.replace("1e-4", "1e-3"))
    assert "mine.py has changed" in cpc("train", "resume=2", "max_steps=3").err
    assert Path("logs/1/sources/mine.py").read_text() == source != Path("logs/3/sources/mine.py").read_text()
