import os
import signal

import pytest
import torch

from cpc_speech.configs.data import DataSettings
from cpc_speech.data.demo import demo_corpus
from cpc_speech.main import main
from cpc_speech.tracking import sacred_compat  # noqa: F401  (before any test imports Sacred itself)
from cpc_speech.training.step.stepper import Stepper
from tests.helpers import SMALL_HEAD, STUDENT, TINY, Result, talkative_heads, write_corpus, write_transcripts


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """One thread each, since tests run side by side, and none of the user's caches or servers."""
    os.environ |= {"XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache")), "OMP_NUM_THREADS": "1"}
    os.environ.pop("CPC_MONGO_URL", None)
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def _run(words):
    try:
        main(list(map(str, words)))
    except SystemExit as stop:
        return stop.code
    return 0


@pytest.fixture
def cpc(capsys):
    """The real command line, in this process to spare the imports."""

    def run(command, *words, status=0):
        capsys.readouterr()
        code = _run([command, "with", *words])
        result = Result(*capsys.readouterr())
        assert code == status, result.err or result.out
        return result

    return run


@pytest.fixture
def train(cpc):
    return lambda *words, **options: cpc("train", *TINY, *words, **options)


@pytest.fixture
def refused(cpc, tmp_path):
    """Expect one line of error, a failing status and no new run folder. Returns the line."""

    def run(command, *words):
        before = set(tmp_path.glob("logs/*"))
        (line,) = [
            line for line in cpc(command, *words, status=1).err.splitlines() if not line.startswith("Warn")
        ]
        assert set(tmp_path.glob("logs/*")) == before
        return line

    return run


@pytest.fixture(scope="session")
def demo(isolated):
    return demo_corpus(DataSettings())


@pytest.fixture(scope="session")
def trained(tmp_path_factory, demo):
    """The folder of one finished run on the demo corpus. Do not change it."""
    logs = tmp_path_factory.mktemp("logs")
    sizes = ["model.width=48", "model.context_dim=48", "model.slow_dim=16", "batch_size=8"]
    words = [
        *TINY,
        *sizes,
        "max_steps=300",
        "validation.figures=true",
        "validation.windows=64",
        "learning_rate=5e-3",
    ]
    assert _run(["train", "with", *words, f"log_dir={logs}"]) == 0
    return logs / "1"


@pytest.fixture(scope="session")
def three_parts(tmp_path_factory, demo):
    """The folder of a brief run of the default: CPC, a student and a voice. Do not change it."""
    logs = tmp_path_factory.mktemp("three_parts")
    assert _run(["train", "with", *TINY, *STUDENT, "max_steps=12", f"log_dir={logs}"]) == 0
    return logs / "1"


@pytest.fixture(scope="session")
def finetuned(tmp_path_factory, three_parts):
    """The folder of a brief fine-tuning of `three_parts`. Do not change it."""
    logs = tmp_path_factory.mktemp("finetuned")
    labelled = write_transcripts(write_corpus(logs / "corpus"), logs / "texts.csv")
    words = [f"checkpoint={three_parts}", *labelled, *SMALL_HEAD, "max_steps=2", f"log_dir={logs}"]
    with talkative_heads():
        assert _run(["finetune", "with", *words]) == 0
    return logs / "1"


@pytest.fixture
def stop_after(monkeypatch):
    """Send this process a signal during the given step, once."""

    def arrange(wanted, *numbers):
        step, pending = Stepper.step, list(numbers)

        def signalled(self, done, *rest):
            while done + 1 == wanted and pending:
                signal.raise_signal(pending.pop(0))
            return step(self, done, *rest)

        monkeypatch.setattr(Stepper, "step", signalled)

    return arrange
