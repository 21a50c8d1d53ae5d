"""Two gloo ranks on loopback, under the real torchrun."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.helpers import (
    ROOT,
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


@pytest.mark.parametrize("recipe", [[], pytest.param([*STUDENT, "optim.muon=0"], marks=pytest.mark.slow)])
def test_two_ranks_make_one_run_that_equals_one_process_accumulating(train, recipe):
    write_corpus(speakers=2, each=2)  # fewer files than ranks x batch
    program = patched_main("torch.save(self.objective.state_dict(), f'rank{rank}.pt')")
    words = [*recipe, "corpus=corpus", "max_steps=12", "log_every=4"]
    with launched("with", *TINY, *words, "seed=None", runner=torchrun(), program=program) as process:
        assert finished(process).count("Results are in") == 1
    assert os.listdir("logs") == ["1"] and same(torch.load("rank0.pt"), torch.load("rank1.pt"))

    train(*words, f"seed={read(1, 'config')['seed']}", "optim.accumulate=2")
    assert curve(1, "loss.train") == pytest.approx(curve(2, "loss.train"), rel=1e-2 if recipe else 1e-5)
    if recipe:
        return
    torch.testing.assert_close(weights(1), weights(2), atol=1e-4, rtol=0)
    train(*words, "init_from=logs/1/last.safetensors")
    for name in ("loss.valid", "accuracy.valid"):
        assert curve(3, name)[0] == curve(1, name)[12]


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
