"""A run is a list of stages, and a model is its trained parts."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from cpc_speech import api
from cpc_speech.model.objectives.clusters import ClusterPrediction
from cpc_speech.model.storage import parse_model_file
from cpc_speech.training.step import memory
from cpc_speech.training.step.stepper import Stepper
from tests.helpers import (
    QUICK,
    ROOT,
    SMALL_HEAD,
    SMALL_VOICE,
    STUDENT,
    curve,
    for_finetuning,
    part_of,
    read,
    same,
    steps_by_stage,
    weights,
    write_corpus,
    write_transcripts,
)

COUNTED = ["corpus=corpus", "log_every=1"]
DEFAULT = [*STUDENT, *COUNTED]
OWN_LOSS = f"objective={ROOT}/examples/own_loss.py:PredictMels"


@pytest.fixture(autouse=True)
def files(in_empty_folder):
    return write_corpus()


def lengths_of_stages(run):
    return [len(steps) for steps in steps_by_stage(run).values()]


@pytest.mark.parametrize(
    ("words", "lengths"),
    [
        (["shares.cpc=2", "shares.student=6", "shares.voice=4", "max_steps=12"], [2, 2, 2, 2, 4]),
        (
            ["shares.cpc=5", "shares.student=4", "shares.voice=1", "clusters.rounds=2", "max_steps=10"],
            [5, 2, 2, 1],
        ),
    ],
)
def test_the_budget_is_divided_by_the_shares(train, words, lengths):
    train(*DEFAULT, *words)
    assert lengths_of_stages(1) == lengths


@pytest.mark.parametrize("limit", ["num_epochs=3", pytest.param("max_minutes=0.1", marks=pytest.mark.slow)])
def test_other_limits_reach_every_stage(train, limit):
    train(*DEFAULT, limit)
    assert list(steps_by_stage(1)) == [1, 2, 3, 4, 5]


def test_a_limit_in_epochs_gives_each_stage_its_share_of_the_steps(train):
    """The voice hears much more audio in a step, and would otherwise get hardly any."""
    train(*SMALL_VOICE, *COUNTED, "stages=[cpc, voice]", "shares.cpc=1", "shares.voice=1", "num_epochs=4")
    train(*COUNTED, "num_epochs=2")
    assert lengths_of_stages(1) == 2 * lengths_of_stages(2)


def test_a_new_cpc_network_standardises_its_input_and_a_trained_one_keeps_its_statistics(train):
    train("paper", "corpus=corpus", "max_steps=1")
    train("paper", "init_from=1", "max_steps=1")
    for run in (1, 2):  # the corpus is uniform between -0.3 and 0.3
        assert weights(run)["parts.cpc.frontend.deviation"].item() == pytest.approx(0.3 / 3**0.5, rel=0.01)


def test_a_very_short_run_trains_each_part_or_says_which_it_left(train):
    train(*DEFAULT, "max_steps=3")
    assert list(api.load_model("logs/1").networks) == ["cpc", "student", "voice"]
    assert "left no step for: student 2, student 3, voice" in train(*DEFAULT, "max_steps=2").err
    assert list(api.load_model("logs/2").networks) == ["cpc", "student"]


def best_at(run, step):
    content = torch.load(f"logs/{run}/checkpoints/step-{step}.pt")["best"]["model"]
    return parse_model_file(content.numpy().tobytes())


def test_each_round_has_a_new_teacher_head_and_clusters(train, monkeypatch):
    """The worst loss counts as the best here, so that a stage's best model is not simply its last."""
    rounds = []
    fit_clusters = ClusterPrediction.fit_clusters

    def noted(objective, batches):
        fit_clusters(objective, batches)
        rounds.append((objective, {name: x.clone() for name, x in objective.model.state_dict().items()}))

    monkeypatch.setattr(ClusterPrediction, "fit_clusters", noted)
    train(*DEFAULT, "max_steps=20", "keep_checkpoints=None", "validate_every=1", "validation.best_is=max")
    ends = [steps[-1] for steps in steps_by_stage(1).values()][:3]
    bests = [best_at(1, step) for step in ends]
    assert [best.step for best in bests] != ends
    assert [best.model.main.part for best in bests] == ["cpc", "student", "student"]

    for (objective, at_start), best in zip(rounds, bests, strict=True):
        earlier = best.model.main.state_dict()
        assert (
            same(objective.teacher.network.state_dict(), earlier) and not objective.teacher.network.training
        )
        torch.testing.assert_close(objective.centroids.norm(dim=1), torch.ones(12))
        if best.model.main.part == "student":
            changed = {name for name in earlier if not torch.equal(earlier[name], at_start[name])}
            assert changed == {"head.weight", "head.bias"}


def test_each_stage_has_its_own_optimiser_and_leaves_the_other_parts_alone(train):
    train(*DEFAULT, "max_steps=12", "keep_checkpoints=None")
    stages = steps_by_stage(1)
    for steps in stages.values():
        adam = torch.load(f"logs/1/checkpoints/step-{steps[-1]}.pt")["stepper"]["optimiser"]["adam"]
        assert {state["step"].item() for state in adam.values()} == {len(steps)}
    final = api.load_model("logs/1").networks
    for part, stage in (("cpc", 1), ("student", 4)):
        assert same(final[part].state_dict(), best_at(1, stages[stage][-1]).model.main.state_dict())
    assert not any("teacher" in name for name in weights(1))


def test_each_stage_is_validated_about_ten_times(train):
    shares = ["shares.cpc=1", "shares.student=1", "shares.voice=1", "clusters.rounds=1"]
    train(
        *DEFAULT,
        *shares,
        "max_steps=150",
        "validation.windows=1",
        "batch_size=16",
        "speaker.batch_size=16",
        "validation.speakers=2",
    )
    validated = curve(1, "loss.valid")
    for steps in steps_by_stage(1).values():
        assert 8 <= len(set(steps) & set(validated)) <= 12


def test_a_validation_that_costs_many_steps_is_rare(train):
    train("max_steps=50")
    assert list(curve(1, "loss.valid")) == [0, 50]


def test_a_raised_limit_gives_every_stage_about_its_share(train, cpc):
    train(*DEFAULT, "max_steps=60")
    train(*DEFAULT, "max_steps=5")
    assert "goes back" in cpc("train", "resume=2", "max_steps=60").out
    assert lengths_of_stages(3) == pytest.approx(lengths_of_stages(1), abs=1)
    assert list(api.load_model("logs/3").networks) == ["cpc", "student", "voice"]


def test_a_slightly_raised_limit_repeats_only_what_it_pays_for(train, cpc):
    train(*DEFAULT, "max_steps=23")
    cpc("train", "resume=1", "max_steps=32")
    assert {stage for step, stage in curve(2, "optim.stage").items() if step > 23} == {4, 5}


def test_init_from_a_student_has_equal_rounds_and_trains_the_voice_again(cpc, three_parts):
    cpc("train", f"init_from={three_parts}", *QUICK, "corpus=corpus", "log_every=1", "max_steps=17")
    assert lengths_of_stages(1) == pytest.approx([14 / 3, 14 / 3, 14 / 3, 3], abs=0.7)
    before = part_of(three_parts, "voice", "best")
    after = part_of(1, "voice", "best")
    assert not any(torch.equal(before[name], after[name]) for name in before)


def finetune(cpc, files, *words):
    """With a rate so low that the weights stay those that it started from."""
    cpc("finetune", *write_transcripts(files), *SMALL_HEAD, "max_steps=1", "learning_rate=1e-12", *words)


@pytest.mark.parametrize("ending", ["own objective", "stopped in CPC"])
def test_finetune_takes_the_part_that_was_trained(train, cpc, files, stop_after, ending):
    if ending == "own objective":
        train("default", "corpus=corpus", OWN_LOSS, "max_steps=2")
    else:
        stop_after(2, signal.SIGTERM)
        train(*DEFAULT, "max_steps=50", status=143)
    finetune(cpc, files, "checkpoint=1")
    assert list(api.load_model("logs/2").networks) == ["cpc"]
    torch.testing.assert_close(part_of(2, "cpc"), part_of(1, "cpc"), atol=1e-8, rtol=0)


def test_fine_tuning_from_scratch_gives_only_the_student(cpc, refused, files):
    finetune(cpc, files, *for_finetuning(STUDENT))
    words = ["checkpoint=1", "corpus=corpus", "out=out"]
    assert "the layers student, and not 'context'" in refused("extract", *words, "layer=context")
    cpc("extract", *words)
    assert json.loads(Path("out/features.json").read_text())["layer"] == "student"


def test_fine_tuning_drops_the_cluster_head_unless_the_student_is_frozen(
    cpc, refused, files, three_parts, finetuned
):
    words = [f"checkpoint={finetuned}", "corpus=corpus", "out=out"]
    assert "and not 'phones'" in refused("extract", *words, "layer=phones")
    finetune(cpc, files, f"checkpoint={three_parts}", "finetune.frozen=true", "learning_rate=0.01")
    before, after = (
        api.load_model(run).features(files[0], layer="phones") for run in (three_parts, "logs/1")
    )
    np.testing.assert_array_equal(after, before)


def test_the_python_call_checks_fine_tuning_as_the_command_does(refused, files, three_parts):
    words = [*write_transcripts(files), "max_steps=1"]
    with pytest.raises(api.InputError, match="no objective"):
        api.train(api.load_config(*words, f"checkpoint={three_parts}"), objective=api.Contrastive)
    with pytest.raises(api.InputError, match="frozen needs a checkpoint"):
        api.train(api.load_config(*words, "finetune.frozen=true"))
    assert "no objective" in refused("finetune", *words, OWN_LOSS)


def test_runs_ranks_no_loss_beside_one_of_another_objective_or_size(train, cpc, stop_after):
    train(*DEFAULT, "max_steps=3")
    train(*DEFAULT, "max_steps=3", "learning_rate=1e-3", "loss.negatives=3")
    train(*DEFAULT, "max_steps=3", "clusters.count=5")
    stop_after(2, signal.SIGTERM)
    train(*DEFAULT, "max_steps=50", "validate_every=1", status=143)
    rows = json.loads(cpc("runs", "runs.format=json").out)
    assert [row["task"] for row in rows] == [1, 1, 2, 3]
    last_round = steps_by_stage(1)[2][-1]
    assert rows[0]["loss.valid"] == read(1, "run")["result"] == curve(1, "loss.valid")[last_round]


def test_auto_batch_size_is_measured_in_each_stage(train, monkeypatch):
    room = {"cpc": 10, "student": 5, "voice": 100}
    backward = Stepper.backward

    def limited(stepper, share, audio, *rest):
        if len(audio) > room[stepper.objective.model.part]:
            raise torch.OutOfMemoryError
        return backward(stepper, share, audio, *rest)

    monkeypatch.setattr(Stepper, "backward", limited)
    monkeypatch.setattr(memory, "check_measurable", lambda _: None)
    monkeypatch.setattr("cpc_speech.training.train.check_measurable", lambda _: None)
    out, err = train(*DEFAULT, "batch_size=auto", "speaker.batch_size=3", "max_steps=3")
    assert re.findall(r"batch (\d+),", out) == ["8", "4", "3"] and "Out of memory" not in err


@pytest.mark.slow
def test_a_checkout_has_one_set_of_classes(three_parts):
    script = (
        "from model import load_model\n"
        "from cpc_speech import api\n"
        f"model = load_model({str(three_parts)!r})\n"
        "print(type(model) is api.Model, 'untrained' in api.baselines(api.NetworkSource(model)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "True True\n"


def test_a_run_records_its_start_and_skips_cpc_even_if_a_recipe_lists_it(cpc, three_parts):
    cpc("train", f"init_from={three_parts}", *QUICK, "corpus=corpus", "stages=[cpc,student]", "max_steps=1")
    assert read(1, "config")["stages"] == ["student"]
    assert read(1, "info")["start"]["sha256"] == api.open_source(three_parts).identity["sha256"]
