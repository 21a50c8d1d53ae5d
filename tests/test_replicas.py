"""On several threads of a CPU, forked replicas each take a part of every batch."""

import multiprocessing
import os
import signal
import threading

import psutil
import pytest
import torch

from cpc_speech.api import CPC, InputError, Student, load_config
from cpc_speech.api import train as train_from_python
from cpc_speech.data.batches.loader import WindowReader
from cpc_speech.model.objectives.clusters import ClusterPrediction
from cpc_speech.training.loop.state import as_tensor
from cpc_speech.training.step.replicas import Replicas
from cpc_speech.training.train import Training
from cpc_speech.validation.threads import torch_threads
from tests.helpers import (
    SMALL_HEAD,
    STUDENT,
    TINY,
    finished,
    launched,
    read,
    same,
    saved_steps,
    wait_for,
    weights,
    write_corpus,
    write_transcripts,
)

pytestmark = pytest.mark.skipif(
    torch.accelerator.is_available(), reason="replicas are for machines with no GPU"
)

DEFAULT = [*TINY, *STUDENT, "corpus=corpus", "batch_size=5", "speaker.batch_size=5"]
STAGES = {"cpc": 0, "student": 1, "voice": -1}


@pytest.fixture(autouse=True)
def two_threads():
    write_corpus(speakers=4, each=4)
    with torch_threads(2):
        yield


def running_stage(name):
    training = Training(load_config(*DEFAULT, "clusters.mask=0"), None)
    state, setup = training.state, training.trainer.setup
    state.model = as_tensor(training.trainer.running.model_file(state))
    return setup.begin(setup.plan.stages[STAGES[name]], state)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("count", [2, 7])
def test_the_parts_give_the_loss_and_the_update_of_the_whole_batch(stage, count, monkeypatch):
    monkeypatch.setattr(
        "cpc_speech.model.objectives.speaker.torch.rand", lambda *shape, **_: torch.ones(shape) / 2
    )
    found = []
    for replica_count in (1, count):
        running = running_stage(stage)
        running.stepper.objective.eval()  # leaves out the random perturbations
        with Replicas(running.stepper, running.reader, replica_count) as replicas:
            stepped = replicas.step(0, {n: running.batch_plan[n] for n in (0, 1)}, 1e-2)
        summed, counted = stepped.outcome.totals["loss"]
        found.append((summed / counted, stepped.outcome.gradient_norms, running.stepper.optimiser.momenta))
        assert stepped.windows == 10
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-6)


def test_a_run_in_replicas_resumes_bit_for_bit_and_loader_workers_change_nothing(train, cpc):
    words = [*STUDENT, "corpus=corpus", "max_steps=16", "checkpoint_every=1", "keep_checkpoints=None"]
    assert "2 replicas" in train(*words).out
    for step in saved_steps(1)[7:]:
        os.remove(f"logs/1/checkpoints/step-{step}.pt")
    cpc("train", "resume=1")
    train(*words, "num_workers=1")
    assert same(weights(1), weights(2)) and same(weights(1), weights(3))
    with torch_threads(1):
        assert "2 replicas" not in train(*words).out


def test_fine_tuning_runs_in_replicas_with_batches_of_half_a_minute(cpc, three_parts):
    labelled = write_transcripts(write_corpus("long", seconds=5))
    assert (
        "2 replicas"
        in cpc("finetune", f"checkpoint={three_parts}", *labelled, *SMALL_HEAD, "max_steps=2").out
    )
    assert read(1, "info")["batch_sizes"] == {"80000": 6}
    cpc("finetune", f"checkpoint={three_parts}", *labelled, *SMALL_HEAD, "max_steps=2", "batch_size=3")
    assert read(2, "info")["batch_sizes"] == {"80000": 3}


@pytest.mark.parametrize("words", [["streaming"], ["paper"], [*STUDENT, "loss.negatives_from=batch"]])
def test_a_loss_with_negatives_from_other_windows_keeps_its_batch_whole(words):
    assert Training(load_config(*TINY, *words, "corpus=corpus"), None).trainer.running.replicas == 1


def test_a_network_with_batch_norm_keeps_its_batch_whole():
    class Normalised(CPC):
        def __init__(self, settings):
            super().__init__(settings)
            self.norm = torch.nn.BatchNorm1d(3)

    config = load_config(*DEFAULT)
    assert Training(config, None).trainer.running.replicas == 2
    assert Training(config, None, network=Normalised).trainer.running.replicas == 1


def in_replica_only(monkeypatch, owner, name, fault):
    original = getattr(owner, name)

    def faulty(*arguments):
        if multiprocessing.parent_process():
            fault()
        return original(*arguments)

    monkeypatch.setattr(owner, name, faulty)


def raising(error):
    def fault():
        raise error

    return fault


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (None, None),
        (raising(InputError("a fault of the input")), "a fault of the input"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "process was killed"),
    ],
)
def test_no_process_or_thread_is_left_however_training_ends(fault, message, monkeypatch):
    def alive():
        threads = [each for each in threading.enumerate() if "tqdm" not in type(each).__module__]
        return set(psutil.Process().children()), threads, torch.get_num_threads()

    config = load_config(*DEFAULT, "max_steps=8")
    before = alive()
    if fault:
        in_replica_only(monkeypatch, ClusterPrediction, "forward", fault)
        with pytest.raises(InputError, match=message):
            train_from_python(config)
    else:
        assert isinstance(train_from_python(config).model.main, Student)
    assert alive() == before


def test_when_a_replica_runs_out_of_memory_the_run_goes_on_alone(train, monkeypatch):
    words = ["default", "model.slow_dim=0", "stages=cpc", "corpus=corpus", "max_steps=3"]
    with torch_threads(1):
        train(*words)
    in_replica_only(monkeypatch, WindowReader, "__getitem__", raising(MemoryError()))
    train(*words)
    torch.testing.assert_close(weights(1), weights(2), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_replicas_end_with_the_run(number):
    words = [*DEFAULT, "checkpoint_every=5", "max_steps=100000"]
    with launched("with", *words, env=os.environ | {"OMP_NUM_THREADS": "2"}) as process:
        wait_for(lambda: saved_steps(1) or process.poll() is not None)
        [replica] = psutil.Process(process.pid).children()
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
        assert "Traceback" not in finished(
            process, status=128 + number if number == signal.SIGINT else -number
        )
    wait_for(lambda: not replica.is_running() or replica.status() == "zombie", seconds=10)
