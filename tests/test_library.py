"""Sacred as its docs describe it, and the Python API."""

import json
import logging
import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from sacred.observers import RunObserver

from cpc_speech import api
from cpc_speech.experiment import ex
from cpc_speech.model.storage import read_model_file
from tests.helpers import STUDENT, TINY, curve, free_port, read, same, write_corpus

UPDATES = dict(word.split("=") for word in TINY[1:])


class Notebook(RunObserver):
    def __init__(self):
        self.metrics, self.artifacts = set(), []

    def started_event(self, config, **_):
        self.config = config
        return "its-own-id"

    def log_metrics(self, metrics_by_name, info):
        self.metrics |= set(metrics_by_name)

    def heartbeat_event(self, captured_out, **_):
        self.output = captured_out

    def artifact_event(self, name, filename, **_):
        self.artifacts.append(name)

    def completed_event(self, stop_time, result):
        self.result = result


def test_an_observer_gets_everything_and_hooks_can_log(monkeypatch):
    monkeypatch.setattr(ex, "observers", [notebook := Notebook()])
    monkeypatch.setattr(ex, "post_run_hooks", [lambda: ex.log_scalar("mine", 7, 1)])
    run = ex.run(named_configs=["paper"], config_updates=UPDATES | {"max_steps": 2, "loss": {"steps": 3}})
    at_the_start = read(1, "config")
    at_the_start["recorded"]["steps"] = None
    assert notebook.config == at_the_start and notebook.config["model"]["context"] == "gru"
    assert notebook.config["loss"]["steps"] == 3 and notebook.config["augment"]["speed"] == 0
    assert notebook.result == run.result == curve(1, "loss.valid")[2] and curve(1, "mine") == {1: 7}
    assert {"loss.train", "mine"} < notebook.metrics and notebook.artifacts == ["best.safetensors"]
    assert "Held out at step 2" in notebook.output
    assert (
        ex.run("probe", {"checkpoint": run._id, "probe.baselines": False, "probe.max_frames": 2000}).result
        > 0
    )
    assert "probe.json" in notebook.artifacts
    with pytest.raises(api.InputError, match="max_steps"):
        ex.run(config_updates={"max_steps": 2.5})
    assert sorted(os.listdir("logs")) == ["1", "2"]


def test_a_users_own_config_and_named_configs_apply_in_order(monkeypatch):
    monkeypatch.setattr(ex, "configurations", [*ex.configurations])
    monkeypatch.setattr(ex, "named_configs", ex.named_configs.copy())
    ex.add_config(flavour="plain", max_steps=1)
    ex.add_named_config("mine", loss={"steps": 2})
    Path("a.yaml").write_text("loss: {steps: 5, negatives: 3}")
    config = ex.run(
        named_configs=["paper", "a.yaml", "mine"], config_updates=UPDATES | {"flavour": "new"}
    ).config
    assert (config["loss"]["steps"], config["loss"]["negatives"], config["flavour"]) == (2, 3, "new")
    ex.run(config_updates={"resume": 1, "max_steps": 2})
    assert read(2, "config")["loss"] == config["loss"]


def test_sacreds_flags_and_commands(train, cpc):
    url = f"mongodb://me:hunter2@127.0.0.1:{free_port()}/sacred"
    out, err = train("max_steps=1", "-F", "runs", "-p", "-m", url)
    assert "max_steps = 1" in out and "MongoDB" in err and Path("runs/1/best.safetensors").exists()
    assert not any(b"hunter2" in path.read_bytes() for path in Path("runs").rglob("*") if path.is_file())
    assert "Best" in train("max_steps=1", "-u").out and not Path("logs").exists()
    assert "Rivière" in cpc("print_named_configs").out
    cpc("save_config", "paper", *TINY, "max_steps=1", "config_filename=saved.json")
    assert not cpc("train", "saved.json").err
    settings = {key: value for key, value in read(1, "config").items() if key != "recorded"}
    assert settings.items() < json.loads(Path("saved.json").read_text()).items()


def test_training_twice_from_python_leaves_the_process_as_it_was():
    def process():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        log, random = logging.getLogger("cpc"), torch.get_rng_state().tolist()
        return handlers, torch.get_num_threads(), threading.excepthook, log.handlers[:], log.level, random

    before, config = process(), api.load_config(*TINY, *STUDENT, max_steps=4, validation={"figures": True})
    first, second = api.train(config), api.train(config, "run")
    assert process() == before and not Path("logs").exists()
    assert (
        same(first.model.state_dict(), api.load_model("run").state_dict()) and first.metrics == second.metrics
    )
    with pytest.raises(api.InputError, match="holds another run"):
        api.train(config, "run")
    assert api.train(api.load_config(resume="run", max_steps=6), "run").metrics
    assert read_model_file("run/last.safetensors").step == 6
    ex.run(config_updates=UPDATES | {"max_steps": 1})
    assert process()[:-1] == before[:-1]  # Sacred seeds the generators, as it is meant to


def test_features_leave_a_training_model_and_the_callers_precision_alone(trained, monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    model, audio = api.load_model(trained), torch.randn(4000)
    expected = model.features(audio)
    np.testing.assert_array_equal(model.train().features(audio), expected)
    model(audio[None]).sum().backward()
    assert all(module.training for module in model.modules())


def test_your_own_feature_source_is_brought_to_100_frames_a_second():
    class Halves(api.FeatureSource):
        frame_rate = 50

        def features(self, audio):
            return np.arange(len(audio) // 320 - 1)[:, None]

    write_corpus()
    assert api.write_features(Halves(), api.load_corpus("corpus"), "out").written == 12
    assert np.load("out/s0u0.npy")[:, 0].tolist() == [min(frame // 2, 48) for frame in range(100)]
