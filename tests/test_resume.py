import errno
import json
import os
import random
import resource
import shutil
import signal
import time
import zipfile
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from cpc_speech.training.loop.schedule import Progress
from cpc_speech.training.loop.state import TrainingState
from tests.helpers import (
    STUDENT,
    TINY,
    curve,
    finished,
    launched,
    read,
    same,
    saved_steps,
    steps_by_stage,
    wait_for,
    weights,
    write_audio,
    write_corpus,
)

EVERYTHING = [
    "optim.ema=0.9",
    "optim.accumulate=2",
    "model.dropout=0.1",
    "augment.pitch=1",
    "augment.noise_snr=10",
]


def assert_ends_alike(first, second):
    assert same(weights(first), weights(second)) and same(weights(first, "best"), weights(second, "best"))
    for name in ("loss.train", "loss.valid", "optim.learning_rate"):
        assert read(first, "metrics")[name]["steps"] == read(second, "metrics")[name]["steps"]
        assert curve(first, name) == curve(second, name)


@pytest.mark.parametrize(
    ("words", "step", "number"),
    [
        ([], 1, signal.SIGINT),
        (EVERYTHING, 13, signal.SIGTERM),
        (["precision=fp16", "validation.best_is=max"], 10, signal.SIGUSR1),
        (["modified", "precision=bf16"], 7, signal.SIGTERM),
        (STUDENT, 3, signal.SIGTERM),
        ([*STUDENT, "precision=bf16"], 8, signal.SIGTERM),
        ([*STUDENT, *EVERYTHING], 17, signal.SIGTERM),
    ],
)
def test_a_stopped_run_resumes_bit_for_bit(train, cpc, stop_after, words, step, number):
    write_corpus()
    words = [*words, "corpus=corpus", "max_steps=24", "validate_every=10", "log_every=4"]
    train(*words)
    stop_after(step, number)
    train(*words, status=128 + number)
    assert read(2, "run")["status"] == "INTERRUPTED" and saved_steps(2)[-1] == step
    cpc("train", "resume=2")
    assert read(3, "run")["meta"]["parent"]["id"] == "2"
    assert_ends_alike(1, 3)


class Killed(BaseException):
    """Ends the run with no chance to save anything."""


@pytest.mark.parametrize(
    "ending", ["stopped at the end", "stopped at the start", "killed unsaved", "killed saved"]
)
def test_a_run_that_ends_at_each_change_of_stage_resumes_bit_for_bit(train, monkeypatch, stop_after, ending):
    write_corpus()
    words = [
        *STUDENT,
        "corpus=corpus",
        "max_steps=14",
        "log_every=1",
        "checkpoint_every=1",
        "optim.ema=0.9",
        "job=a",
    ]
    train(*words)
    changes = [steps[-1] for steps in steps_by_stage(1).values()][:-1]
    save = TrainingState.save

    def save_until(step):
        def saving(state, *rest):
            if state.progress.step != step or ending == "killed saved":
                save(state, *rest)
            if state.progress.step == step:
                raise Killed

        return saving

    for run, step in enumerate(changes, 2):
        if ending.startswith("stopped"):
            stop_after(step + ending.endswith("start"), signal.SIGTERM)
            train(*words, status=143)
        else:
            with monkeypatch.context() as patch, pytest.raises(Killed):
                patch.setattr(TrainingState, "save", save_until(step))
                train(*words)
        offset = {"stopped at the start": 1, "killed unsaved": -1}.get(ending, 0)
        assert saved_steps(run)[-1] == step + offset
    train(*words)
    assert len(changes) == 4
    assert_ends_alike(1, 6)


def test_the_default_goes_back_to_the_end_of_an_epoch(train, cpc):
    write_corpus()
    train(*STUDENT, "corpus=corpus", "num_epochs=4", "keep_checkpoints=None")
    for run, epoch in enumerate((1, 2, 3), 2):
        cpc("train", "resume=1", f"start_epoch={epoch}")
        assert_ends_alike(1, run)


def test_a_second_ctrl_c_stops_at_once(train, stop_after):
    stop_after(3, signal.SIGINT, signal.SIGINT)
    train("max_steps=9", status=130)
    assert read(1, "run")["status"] == "INTERRUPTED" and not saved_steps(1)


@pytest.mark.parametrize(
    ("number", "workers"),
    [
        (signal.SIGTERM, 2),
        (signal.SIGKILL, 0),
        pytest.param(signal.SIGINT, 2, marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, 2, marks=pytest.mark.slow),
    ],
)
def test_a_signal_to_the_whole_group_then_the_same_job_again(train, cpc, number, workers):
    words = [*STUDENT, "max_steps=150", "checkpoint_every=7", f"num_workers={workers}", "job=a"]
    with launched("with", *TINY, *words) as process:
        wait_for(lambda: saved_steps(1))
        os.killpg(process.pid, number)
        assert "Traceback" not in finished(process, -number if number == signal.SIGKILL else 128 + number)
    assert ("DEAD" if number == signal.SIGKILL else "INTERRUPTED") in cpc("runs").out
    assert "Resuming" in train(*words).out
    assert "Resuming" not in train(*words).out  # the job is complete, so this is a new run
    assert_ends_alike(2, 3)


def test_a_job_that_is_still_running_is_refused(refused):
    with launched("with", *TINY, "job=a", "max_minutes=2"):
        wait_for(Path("logs/1/run.json").exists)
        assert "still running" in refused("train", "job=a")


def test_start_epoch_raised_limits_and_moved_runs(train, cpc, refused, monkeypatch):
    write_corpus()
    train("corpus=corpus", "num_epochs=4")
    cpc("train", "resume=1", "start_epoch=2")
    assert_ends_alike(1, 2)
    assert "kept: 2, 3, 4" in refused("train", "resume=1", "start_epoch=1")
    assert "has reached num_epochs=4" in refused("train", "resume=1")
    shutil.move("logs", "elsewhere/logs")
    monkeypatch.chdir("elsewhere")
    cpc("train", "resume=logs/1", "num_epochs=5")
    assert saved_steps(3) == [saved_steps(1)[-1] * 5 // 4]


def test_elapsed_time_carries_over_and_checkpoints_come_by_the_clock(train, cpc):
    train("max_minutes=0.02", "checkpoint_minutes=0.005", "keep_checkpoints=None")
    cpc("train", "resume=1", "max_minutes=0.025")
    seconds = [
        torch.load(f"logs/{run}/checkpoints/step-{saved_steps(run)[-1]}.pt")["progress"]["seconds"]
        for run in (1, 2)
    ]
    assert len(saved_steps(1)) > 1 and 1.2 <= seconds[0] < seconds[1] and seconds[1] >= 1.5
    assert saved_steps(2)[-1] < 2 * saved_steps(1)[-1]


def test_changes_that_cannot_be_honoured_are_refused_by_name(train, refused):
    files = write_corpus()
    train(*STUDENT, "corpus=corpus", "max_steps=2")
    of_later_stages = (
        "student.width=8",
        "clusters.count=5",
        "voice.width=4",
        "speaker.crop=1",
        "shares.cpc=1",
    )
    for change in ("model.width=8", "loss.steps=2", "batch_size=2", "seed=9", "stages=cpc", *of_later_stages):
        assert f"{change.partition('=')[0]} cannot change" in refused(
            "train", "resume=1", "max_steps=4", change
        )
    write_audio(files[0], seed=77)
    assert "corpus has changed" in refused("train", "resume=1", "max_steps=4")


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-100], lambda data: data[:9000] + bytes(2000) + data[11000:]]
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(train, cpc, stop_after, damage):
    train(*STUDENT, "max_steps=12")
    stop_after(8, signal.SIGTERM)
    train(*STUDENT, "max_steps=12", "checkpoint_every=3", status=143)
    newest = Path("logs/2/checkpoints/step-8.pt")
    newest.write_bytes(damage(newest.read_bytes()))
    out, err = cpc("train", "resume=2")
    assert "step-8.pt is damaged" in err and "step-6.pt" in out
    assert_ends_alike(1, 3)


def test_keep_n_prunes_only_after_writing(monkeypatch):
    for step in (8, 9, 10, 11):
        TrainingState({}, {}, torch.zeros(0), {}, Progress(step)).save(Path(), keep=2)

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"step-12\.pt"):
        TrainingState({}, {}, torch.zeros(0), {}, Progress(12)).save(Path(), keep=2)
    assert sorted(os.listdir("checkpoints")) == ["step-10.pt", "step-11.pt"]


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_disk_that_takes_no_more_ends_the_run_clearly(cpc):
    with launched("with", *TINY, "max_minutes=2", "checkpoint_every=5") as process:
        wait_for(lambda: saved_steps(1))
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))
        output = finished(process, 1)
    assert "Traceback" not in output and "File too large" in output.splitlines()[-1]
    assert read(1, "run")["status"] == "FAILED"
    assert not cpc("train", "resume=1", f"max_steps={saved_steps(1)[-1] + 1}").err


@pytest.mark.slow
def test_eight_launches_at_once_get_eight_runs():
    with ExitStack() as stack:
        words = ["with", *TINY, "max_steps=2", "seed=None", "data.cache_dir=cache"]
        for process in [stack.enter_context(launched(*words)) for _ in range(8)]:
            finished(process)
    assert {read(run, "run")["status"] for run in range(1, 9)} == {"COMPLETED"}
    assert len({read(run, "config")["seed"] for run in range(1, 9)}) == 8


def assert_every_file_parses(folder):
    for path in filter(Path.is_file, folder.rglob("*")):
        if path.suffix == ".json":
            json.loads(path.read_text())
        elif path.suffix == ".pt":
            assert zipfile.ZipFile(path).testzip() is None
        elif path.suffix == ".safetensors":
            load_file(path)
        elif path.suffix == ".tmp":  # killed between getting a name and getting the right one
            assert path.stat().st_size
        else:
            assert path.suffix in (".txt", ".tsv") or path.name.startswith("events.")


@pytest.mark.slow
def test_fifty_kills_at_random_moments(train):
    moments, words = random.Random(0), ["max_steps=3000", "checkpoint_every=2", "validate_every=25", "job=a"]
    for run in range(1, 51):
        with launched("with", *TINY, *words) as process:
            wait_for(Path(f"logs/{run}").exists)
            time.sleep(moments.uniform(0, 0.6))
            process.kill()
            assert "damaged" not in finished(process, -signal.SIGKILL)
        assert_every_file_parses(Path(f"logs/{run}"))
    assert "Resuming" in train(*words, "checkpoint_every=None").out
    train(*words, "checkpoint_every=None")
    assert_ends_alike(51, 52)
