"""Sacred's flags, a user's own main function, and Sacred on a new Python."""

import os
from importlib.util import find_spec
from pathlib import Path

import pytest

from cpc_speech.experiment import ex
from tests.helpers import ROOT, TINY, curve, finished, launched, read


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-q", "save_config"),
        ("-P 3", "save_config"),
        ("-b 0", "seconds above 0"),
        ("-b often", "seconds above 0"),
        ("-l loud", "DEBUG"),
        ("-C all", "no, sys, fd"),
        ("-i first", "whole number"),
        ("-i 4", "already has a run"),
        ("-S bucket", "s3://BUCKET/FOLDER"),
    ],
)
def test_a_flag_that_cannot_work_is_refused_before_a_run_exists(refused, flags, message):
    Path("logs/4").mkdir(parents=True)
    assert message in refused("train", *TINY, "max_steps=1", *flags.split())


@pytest.mark.skipif(bool(find_spec("hashfs")), reason="the observer's packages are installed")
def test_an_observer_flag_names_the_packages_that_it_lacks(refused):
    assert "pip install tinydb" in refused("train", *TINY, "max_steps=1", "-t", "db")


@pytest.mark.parametrize("capture", ["sys", "fd"])
def test_the_other_flags_apply(train, capture):
    flags = ["-i", "7", "-n", "mine", "-c", "a note", "-b", "0.5", "-C", capture, "-f", "-d", "-l", "WARNING"]
    assert not train("max_steps=1", *flags).out
    run = read(7, "run")
    assert run["status"] == "COMPLETED"
    assert run["experiment"]["name"] == "mine"
    assert run["meta"]["comment"] == "a note"
    assert 1 in curve(7, "loss.valid")


def test_enforce_clean_follows_the_checkout(train, refused, monkeypatch):
    monkeypatch.setattr("cpc_speech.tracking.provenance.ROOT", Path("code").absolute())
    words = ["train", *TINY, "max_steps=1", "-e"]
    assert "git checkout" in refused(*words)
    Path("code").mkdir()
    Path("code/model.py").write_text("committed")
    git = "git -C code -c user.name=me -c user.email=me@example.org"
    assert os.system(f"{git} init -q && {git} add . && {git} commit -qm first") == 0
    train("max_steps=1", "-e")
    Path("code/model.py").write_text("edited")
    assert "uncommitted" in refused(*words)


@pytest.fixture
def own_commands(monkeypatch):
    """Whatever the test adds to the experiment is gone after it."""
    for name in ("commands", "captured_functions"):
        monkeypatch.setattr(ex, name, getattr(ex, name).copy())
    monkeypatch.setattr(ex, "default_command", ex.default_command)


def test_a_users_main_function_is_the_default_command(own_commands):
    @ex.main
    def twice(max_steps):
        return 2 * max_steps

    assert ex.run(config_updates={"max_steps": 2, "model.width": 16}).result == 4
    assert not Path("logs").exists()


def test_a_users_automain_may_be_called_train_and_takes_sacreds_flags():
    """The program also takes away what Python 3.14 did."""
    Path("mine.py").write_text(
        "import pkgutil\n"
        "vars(pkgutil).pop('find_loader', None)\n"
        "from cpc_speech.experiment import ex\n"
        "@ex.automain\n"
        "def train(max_steps):\n"
        "    return 2 * max_steps\n"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with launched("with", "max_steps=21", "-F", "logs", program="mine.py", env=environment) as process:
        finished(process)
    assert read(1, "run")["result"] == 42
