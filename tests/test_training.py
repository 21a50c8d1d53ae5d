import math
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

from cpc_speech.configs.training import ValidationSettings
from cpc_speech.model.errors import InputError
from cpc_speech.model.networks.cpc import CPC
from cpc_speech.model.objectives.infonce import Contrastive
from cpc_speech.model.storage import read_model_file
from cpc_speech.training import setup
from cpc_speech.training.process import hardware
from cpc_speech.training.process.hardware import Hardware
from cpc_speech.training.step.memory import largest_that_fits
from cpc_speech.training.step.stepper import is_out_of_memory
from tests.helpers import (
    SPEECH,
    VARIANTS,
    curve,
    needs_speech,
    read,
    same,
    saved_steps,
    weights,
    write_corpus,
)


def test_the_demo_learns_and_leaves_its_records(trained):
    run, loss = read(trained, "run"), curve(trained, "loss.valid")
    assert (
        run["status"] == "COMPLETED"
        and run["result"] == loss[300] < 0.92 * curve(trained, "loss.valid_chance")[300]
    )
    assert curve(trained, "speaker.accuracy")[300] > curve(trained, "speaker.accuracy")[0]
    assert {"cout.txt", "best.safetensors", "last.safetensors", "held_out.tsv", "tsne.png"} <= {
        p.name for p in trained.iterdir()
    }
    assert re.search(
        r"SYNTHETIC.*12 speakers.*parameters on cpu.*examples/s.*Results are in",
        (trained / "cout.txt").read_text(),
        re.DOTALL,
    )


@pytest.mark.slow
@needs_speech
def test_real_speech_is_learned(cpc):
    cpc("train", f"corpus={SPEECH / 'dev-clean'}", "max_steps=150", "seed=0", "validation.figures=false")
    before = curve(1, "speaker.accuracy")[0]
    after = curve(1, "speaker.accuracy_voice")[150]
    chance = math.log(read(1, "config")["clusters"]["count"])
    assert read(1, "run")["result"] < 0.85 * chance and after > before + 0.1


@pytest.mark.parametrize(
    "words",
    [
        *VARIANTS.values(),
        ["precision=bf16", "model.dropout=0.1", "loss.negatives_from=speaker"],
        ["precision=auto", "fp16=true", "model.norm=false", "model.frame_layers=2", "model.context=average"],
    ],
)
def test_variants_train(train, words):
    train(*words, "max_steps=2")
    assert math.isfinite(curve(1, "loss.valid")[2])
    assert curve(1, "gradient.encoder")[2] > 0
    moments = torch.load("logs/1/checkpoints/step-2.pt")["stepper"]["optimiser"]["adam"].values()
    assert {state["step"].item() for state in moments} == {2}


def test_limits_and_their_default(train):
    write_corpus(speakers=1, each=3)  # two of them train: 6 windows, 2 batches
    assert "num_epochs=20 (the default" in train("corpus=corpus").out
    train("corpus=corpus", "num_epochs=3", "max_steps=100", "keep_checkpoints=None")
    train("corpus=corpus", "num_epochs=100", "max_steps=5")
    train("max_minutes=0.02", "log_every=1")
    assert [saved_steps(run) for run in (1, 2, 3)] == [[36, 38, 40], [2, 4, 6], [2, 4, 5]]
    rates = list(curve(4, "optim.learning_rate").values())
    assert rates[-1] < max(rates) / 5 and "speaker.accuracy" not in read(1, "metrics")


def test_best_follows_its_direction_and_ignores_nan():
    loss, accuracy = ValidationSettings(), ValidationSettings(best="accuracy.valid")
    assert not loss.prefers(math.nan, None) and loss.prefers(9, None)
    assert loss.prefers(1, 2) and not accuracy.prefers(1, 2)


@pytest.mark.parametrize(
    ("words", "metric", "pick"),
    [
        ([], "loss.valid", min),
        (["validation.best_is=max"], "loss.valid", max),
        (["validation.best=speaker.accuracy"], "speaker.accuracy", max),
    ],
)
def test_the_best_model_is_the_best_validated(train, words, metric, pick):
    train("max_steps=40", "validate_every=10", "validation.speakers=3", *words)
    values = curve(1, metric)
    assert list(values) == [0, 10, 20, 30, 40] and curve(1, "speaker.chance")[0] == 1 / 3
    by_loss = sorted(list(values)[1:], key=curve(1, "loss.valid").get)  # which breaks ties
    assert read_model_file("logs/1").step == pick(by_loss, key=values.get)


def test_validation_is_repeatable_held_out_and_leaves_training_alone(train, demo):
    train("max_steps=12", "model.dropout=0.2", "validate_every=1")
    train("max_steps=12", "model.dropout=0.2")
    train("max_steps=2", "init_from=logs/2/last.safetensors", "seed=5", "batch_size=3")
    assert same(weights(1), weights(2))
    assert curve(1, "loss.valid")[12] == curve(2, "loss.valid")[12] == curve(3, "loss.valid")[0]
    held = Path("logs/1/held_out.tsv").read_text().splitlines()
    assert len(held) + len(weights(1)["seen"]) == len(list(demo.rglob("*.flac")))


def test_collapse_and_chance_are_reported(train):
    class Deaf(CPC):
        def encode(self, audio):
            return [0 * codes for codes in super().encode(audio)]

        def summarise(self, codes, state=None):
            return [0 * context for context in super().summarise(codes, state)[0]], None

    with mock.patch("cpc_speech.model.bundle.OUR_CLASSES", (Deaf,)):
        assert "has collapsed" in train("max_steps=2").err
    assert "no better than chance" in train("max_steps=200", "learning_rate=1e-12").err


def test_a_streak_of_bad_steps_fails_and_spares_the_checkpoints(train, monkeypatch):
    forward, calls = Contrastive.forward, []

    def spoiled(self, batch):
        calls.extend([None] * self.training)
        return forward(
            self, batch._replace(audio=batch.audio * (math.nan if len(calls) == 3 or len(calls) > 6 else 1))
        )

    monkeypatch.setattr(Contrastive, "forward", spoiled)
    err = train("max_steps=50", "checkpoint_every=1", "log_every=1", "optim.max_skipped=5", status=1).err
    assert "not finite for 5 steps in a row" in err and read(1, "run")["status"] == "FAILED"
    assert saved_steps(1) == [4, 5, 6] and curve(1, "optim.skipped_steps")[6] == 1
    assert all(tensor.isfinite().all() for tensor in weights(1).values())


@pytest.mark.parametrize("room", [0, 1, 5, 100, 1000, 9999])
def test_the_search_for_a_batch_size_ends_close_below_the_limit(room):
    assert min(room, 4096) * 15 // 16 <= largest_that_fits(lambda size: size <= room, 4096) <= room


@pytest.mark.parametrize("native", [True, False])
def test_auto_precision_is_bf16_only_where_native(monkeypatch, native):
    monkeypatch.setattr(hardware, "has_native_bf16", lambda: native)
    assert hardware.choose_hardware("cpu", "auto").precision == ("bf16" if native else "fp32")


def test_init_from_brings_its_network_and_refuses_another(cpc, refused, trained):
    assert "has model.width=48" in refused("train", f"init_from={trained}", "model.width=8")
    cpc("train", f"init_from={trained}", "max_steps=1", "validation.figures=false")
    assert read(1, "config")["model"] == read(trained, "config")["model"]


def test_an_unusable_gpu_is_said_and_mps_is_never_chosen_unasked(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    Path("nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: A card (UUID: 1)'\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(InputError, match="cannot use"):
        hardware.choose_hardware("auto")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert hardware.choose_hardware("auto").device.type == "cpu"


def test_workers_share_the_cores_of_their_own_node(monkeypatch):
    monkeypatch.setattr(setup, "cores", lambda: 32)
    for name, value in {"WORLD_SIZE": "64", "LOCAL_WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    assert setup.worker_count(None, Hardware(torch.device("cuda"), "bf16")) == 7


@pytest.mark.parametrize(
    "text", ["CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"]
)
def test_each_librarys_out_of_memory_is_recognised(text):
    assert is_out_of_memory(RuntimeError(f"error: {text}")) and not is_out_of_memory(
        RuntimeError("illegal access")
    )
