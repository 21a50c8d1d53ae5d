"""A run's config.json runs it again."""

import json
import shutil
import time
from pathlib import Path

import pytest

from cpc_speech.training.loop.clock import Clock
from cpc_speech.training.loop.schedule import Progress
from cpc_speech.training.step.stepper import Stepper
from cpc_speech.validation.threads import torch_threads
from tests.helpers import STUDENT, curve, read, same, steps_by_stage, weights, write_corpus


def test_a_rerun_of_a_timed_run_has_the_same_steps_and_weights_on_a_slower_machine(train, cpc, monkeypatch):
    write_corpus()
    train(*STUDENT, "corpus=corpus", "max_minutes=0.05", "log_every=1", "log_dir=authors")
    shutil.copy("authors/1/config.json", "shared.json")
    step = Stepper.step
    monkeypatch.setattr(Stepper, "step", lambda *arguments: time.sleep(0.005) or step(*arguments))
    result = cpc("train", "shared.json")
    assert "earlier run's steps" in result.out and "will differ" not in result.err

    assert [path.name for path in Path("authors").iterdir()] == ["1"]
    shutil.copytree("authors/1", "logs/2")
    assert same(weights(1), weights(2)) and same(weights(1, "best"), weights(2, "best"))
    assert curve(1, "optim.learning_rate") == curve(2, "optim.learning_rate")
    recorded = read(1, "config")["recorded"]
    assert recorded == read(2, "config")["recorded"]
    counts = [int(each.partition(": ")[2]) for each in recorded["steps"].split(", ")]
    assert counts == [len(steps) for steps in steps_by_stage(1).values()]


def test_a_rerun_goes_by_the_time_when_asked_to_or_under_another_limit(train, cpc):
    write_corpus()
    train("corpus=corpus", "max_minutes=0.002")
    config = read(1, "config")
    config["recorded"]["clock"] = "1:0.0001 1000:1.0"
    Path("fast.json").write_text(json.dumps(config))
    for words in (["recorded.clock=None"], ["max_minutes=0.003"]):
        assert "earlier run's steps" not in cpc("train", "fast.json", *words).out
    assert max(read(run, "info")["step"] for run in (2, 3)) < 500


def test_a_rerun_says_what_differs(train, cpc):
    write_corpus()
    write_corpus("other", each=5)
    train("corpus=corpus", "max_steps=1")
    with torch_threads(2):
        warning = cpc("train", "logs/1/config.json", "corpus=other", "precision=bf16").err
    assert all(words in warning for words in ("another corpus", "precision=fp32", "OMP_NUM_THREADS=1"))
    assert read(2, "config")["recorded"]["precision"] == "bf16"


def test_a_rerun_starts_from_its_authors_run_and_not_from_the_callers_of_that_id(train, cpc):
    write_corpus()
    train("corpus=corpus", "max_steps=1", "seed=2")
    train("corpus=corpus", "max_steps=1", "log_dir=authors")
    train("corpus=corpus", "max_steps=1", "log_dir=authors", "init_from=1")
    cpc("train", "authors/2/config.json")
    assert read(2, "info")["start"] == json.loads(Path("authors/2/info.json").read_text())["start"]


@pytest.mark.parametrize("later_pace", [0.005, 0.02, 0.1])
def test_the_clock_is_read_seldom_and_the_run_still_ends_on_time(later_pace):
    progress = Progress(readings={})
    clock = Clock(300, None)
    real = 4.0  # of preparing the stage
    while progress.seconds < 300:
        progress.step += 1
        real += 0.02 if real < 100 else later_pace
        clock.advance(progress, real, portion=1)
    assert real == pytest.approx(300, abs=1) and len(progress.readings) < 200
