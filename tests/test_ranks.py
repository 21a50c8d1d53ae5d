"""Two gloo ranks on loopback, under the real torchrun."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.helpers import (
    ROOT,
    SMALL_HEAD,
    STUDENT,
    TINY,
    curve,
    finished,
    launched,
    read,
    same,
    saved_steps,
    torchrun,
    wait_for,
    weights,
    write_corpus,
    write_transcripts,
)


def patched_main(patch):
    """A main.py whose `Stepper.step` also runs `patch`."""
    Path("patched.py").write_text(
        f"import os, sys, torch\nsys.path.insert(0, {str(ROOT)!r})\n"
        "from cpc_speech import main\nfrom cpc_speech.training.step.stepper import Stepper\n"
        "step, rank = Stepper.step, int(os.environ['RANK'])\n"
        f"def patched(self, done, *rest):\n    outcome = step(self, done, *rest)\n"
        f"    {patch}\n    return outcome\n"
        "Stepper.step = patched\nmain.main()\n"
    )
    return "patched.py"


@pytest.mark.parametrize(
    "recipe", [pytest.param([], marks=pytest.mark.slow), STUDENT], ids=["streaming", "default"]
)
def test_two_ranks_make_one_run_that_equals_one_process_accumulating(train, recipe):
    write_corpus(speakers=2, each=2)  # fewer files than ranks x batch
    program = patched_main("torch.save(self.objective.state_dict(), f'rank{rank}.pt')")
    words = [*recipe, "corpus=corpus", "max_steps=12", "log_every=4"]
    with launched("with", *TINY, *words, "seed=None", runner=torchrun(), program=program) as process:
        assert finished(process).count("Results are in") == 1
    assert os.listdir("logs") == ["1"] and same(torch.load("rank0.pt"), torch.load("rank1.pt"))

    train(*words, f"seed={read(1, 'config')['seed']}", "optim.accumulate=2")
    assert curve(1, "loss.train") == pytest.approx(curve(2, "loss.train"), rel=1e-5)
    torch.testing.assert_close(weights(1), weights(2), atol=1e-4, rtol=0)
    if recipe:
        return  # the rest starts from the last stage's objective, which only a run of one stage keeps
    train(*words, "init_from=logs/1/last.safetensors")
    for name in ("loss.valid", "accuracy.valid"):
        assert curve(3, name)[0] == curve(1, name)[12]


@pytest.mark.slow
def test_sigterm_stops_both_and_one_process_resumes(cpc):
    with launched("with", *TINY, "max_minutes=3", "checkpoint_every=5", runner=torchrun()) as process:
        wait_for(lambda: saved_steps(1))
        process.send_signal(signal.SIGTERM)
        output = finished(process, None)
    last = saved_steps(1)[-1]
    assert read(1, "run")["status"] == "INTERRUPTED" and f"Stopped at step {last}" in output
    cpc("train", "resume=1", f"max_steps={last + 3}")
    assert torch.load(f"logs/2/checkpoints/step-{last + 3}.pt")["progress"]["batches"] == 2 * last + 3


@pytest.mark.parametrize("rank", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_a_failure_on_one_rank_ends_both(rank):
    program = patched_main(f"assert (rank, done) != ({rank}, 3), 'planted'")
    with launched("with", *TINY, "max_minutes=3", runner=torchrun(), program=program) as process:
        assert "planted" in finished(process, 1)
    assert read(1, "run")["status"] == "FAILED"


@pytest.mark.slow
def test_two_ranks_resume_one_process_and_share_extraction(train):
    files = write_corpus()
    train("corpus=corpus", "max_steps=3", "data.decode_once=true")
    with launched("with", "resume=1", "max_steps=6", runner=torchrun()) as process:
        finished(process)
    assert read(2, "info")["processes"] == 2
    with launched(
        "extract", "with", "checkpoint=2", "corpus=corpus", "out=out", runner=torchrun()
    ) as process:
        assert "Wrote 6 files" in finished(process)
    assert all(len(np.load(f"out/{file.stem}.npy")) == 100 for file in files)


@pytest.mark.slow
def test_two_ranks_validate_when_one_process_that_accumulates_does(train):
    """Each stage starts from the best model of the one before, so the weights depend on this."""
    write_corpus()
    words = [
        *STUDENT,
        "corpus=corpus",
        "max_steps=60",
        "validation.windows=1",
        "batch_size=8",
        "clusters.rounds=1",
    ]
    with launched("with", *TINY, *words, runner=torchrun()) as process:
        finished(process)
    train(*words, "optim.accumulate=2")
    assert list(curve(1, "loss.valid")) == list(curve(2, "loss.valid")) and len(curve(1, "loss.valid")) > 8
    torch.testing.assert_close(weights(1, "best"), weights(2, "best"), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_two_ranks_resume_fine_tuning(cpc, three_parts, stop_after):
    words = [f"checkpoint={three_parts}", *write_transcripts(write_corpus()), *SMALL_HEAD, "max_steps=4"]
    stop_after(2, signal.SIGTERM)
    cpc("finetune", *words, status=143)
    with launched("finetune", "with", "resume=1", runner=torchrun()) as process:
        assert finished(process).count("Resuming") == 1
    cpc("finetune", "resume=1", "optim.accumulate=2")
    assert read(2, "info")["processes"] == 2
    torch.testing.assert_close(weights(2), weights(3), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "setting", "result"),
    [("units", "units.clusters=4", "units.txt"), ("probe", "probe.baselines=false", "probe.json")],
)
def test_a_command_for_one_process_runs_once_under_torchrun(cpc, three_parts, command, setting, result):
    write_corpus()
    words = [f"checkpoint={three_parts}", "corpus=corpus", setting]
    with launched(command, "with", *words, "out=two", runner=torchrun()) as process:
        assert finished(process).count("Corpus: ") == 1
    assert len(list(Path("logs").glob("*/run.json"))) == (command == "probe")
    cpc(command, *words, "out=one")
    assert Path("two", result).read_text() == Path("one", result).read_text()
