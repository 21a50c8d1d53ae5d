import math
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

from cpc_speech.configs.training import OptimSettings, ValidationSettings
from cpc_speech.data.batches.augment import Augmenter
from cpc_speech.model.errors import InputError
from cpc_speech.model.networks.cpc import CPC
from cpc_speech.model.objectives.base import Inputs
from cpc_speech.model.objectives.infonce import Contrastive
from cpc_speech.model.storage import read_model_file
from cpc_speech.training import setup
from cpc_speech.training.loop.schedule import learning_rate
from cpc_speech.training.process import hardware
from cpc_speech.training.process.hardware import Hardware
from cpc_speech.training.step.memory import largest_that_fits
from cpc_speech.training.step.stepper import Stepper, is_out_of_memory
from tests.helpers import (
    SPEECH,
    VARIANTS,
    config_of,
    curve,
    needs_speech,
    objective_of,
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
    before, after = curve(1, "speaker.accuracy").values()
    assert read(1, "run")["result"] < 0.85 * curve(1, "loss.valid_chance")[150] and after > before + 0.1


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


def test_learning_rate_at_the_start_after_warm_up_and_at_the_end():
    cosine, constant = OptimSettings(schedule="cosine", warmup=10), OptimSettings(schedule="constant")
    rates = [learning_rate(step, 110, 1, 1.0, cosine) for step in (0, 9, 10, 60, 109)]
    assert rates == pytest.approx([0.1, 1, 1, 0.5, 0], abs=1e-3)
    assert learning_rate(0, 110, 1, 1.0, constant) == learning_rate(109, 110, 1, 1.0, constant) == 1


@pytest.mark.parametrize(("epochs", "epoch", "decay"), [(20, 100, 2000), (20, 2, 1000), (None, 100, 9000)])
def test_a_run_of_many_epochs_holds_its_rate_until_the_last_few(epochs, epoch, decay):
    settings = OptimSettings(schedule="cosine", warmup=0, decay_epochs=epochs)
    rates = [learning_rate(9000 - left, 9000, epoch, 1.0, settings) for left in (9000, decay, decay // 2, 0)]
    assert rates == pytest.approx([1, 1, 0.5, 0])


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

    with mock.patch("cpc_speech.model.bundle.CPC", Deaf):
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


def stepper_of(precision="fp32", **settings):
    torch.manual_seed(0)
    objective = objective_of("model.slow_dim=0", "model.dropout=0", "loss.dropout=0")
    return Stepper(
        objective,
        Augmenter(config_of("augment.speed=0").augment),
        OptimSettings(**settings),
        Hardware(torch.device("cpu"), precision),
        0,
    )


def batch_of(seed, rows=4):
    audio = torch.randn(rows, 5120, generator=torch.Generator().manual_seed(seed))
    return Inputs(audio, torch.full((rows,), 5120), torch.zeros(rows))


def gradient(batches, stepper=None):
    stepper = stepper or stepper_of(clip=None)
    totals = stepper.step(0, batches, 0.0).totals
    return torch.cat([weight.grad.flatten() for weight in stepper.weights]), totals


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_bad_step_leaves_weights_and_optimiser_untouched(precision):
    stepper = stepper_of(precision, muon=5, weight_decay=0.1)
    stepper.step(0, {0: batch_of(0)}, 1e-2)

    def state():
        moments = [value for state in stepper.optimiser.adam.state.values() for value in state.values()]
        moments += stepper.optimiser.momenta.values()
        return torch.cat([tensor.detach().flatten() for tensor in [*stepper.weights, *moments]])

    before, bad = state(), batch_of(1)
    bad.audio[0, 100] = math.inf
    assert not stepper.step(1, {1: bad}, 1e-2).gradient_norms.isfinite().all()
    assert torch.equal(state(), before)
    assert precision == "fp32" or stepper.scaler.get_scale() < 2**16


def test_accumulation_is_the_mean_over_micro_batches():
    batches = {0: batch_of(0), 1: batch_of(1)}
    alone = [gradient({number: batch})[0] for number, batch in batches.items()]
    torch.testing.assert_close(gradient(batches)[0], sum(alone) / 2)


def test_out_of_memory_splits_the_batch_and_loses_nothing():
    batches, stepper = {0: batch_of(0, 2), 1: batch_of(1, 7)}, stepper_of(clip=None)
    backward = stepper.backward

    def limited(share, audio, *rest):
        totals = backward(share, audio, *rest)  # the gradients are spoiled before it fails
        if len(audio) > 2:
            torch.empty(2**60)
        return totals

    stepper.backward = limited
    torch.testing.assert_close(gradient(batches, stepper), gradient(batches))


def test_clipping_weight_decay_and_averaging():
    assert gradient({0: batch_of(0)}, stepper_of(clip=0.01))[0].norm() == pytest.approx(0.01, rel=1e-3)
    plain, decayed = stepper_of(weight_decay=0, ema=0.5), stepper_of(weight_decay=1)
    start = plain.weights[0].detach().clone()
    for stepper in (plain, decayed):
        stepper.step(100, {0: batch_of(0)}, 0.1)
    torch.testing.assert_close(plain.weights[0] - decayed.weights[0], 0.1 * start)
    torch.testing.assert_close(next(plain.result.parameters()), (start + plain.weights[0]) / 2)


def test_model_files_hold_the_averaged_weights(train):
    train("max_steps=20", "optim.ema=0.9")
    stored = torch.load("logs/1/checkpoints/step-20.pt")["stepper"]
    published = {
        name.replace("parts.cpc.", "model.").removeprefix("objective."): tensor
        for name, tensor in weights(1).items()
        if name != "seen"
    }
    assert same(published, stored["averaged"]) and not same(published, stored["weights"])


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


def test_muon_matches_pytorchs_own():
    stepper = stepper_of(muon=1, weight_decay=0.1)
    weight = stepper.objective.model.contexts["main"].rnn.weight_hh_l0
    twin = torch.nn.Parameter(start := weight.detach().clone()).clone().detach().requires_grad_()
    theirs = torch.optim.Muon([twin], 0.01, 0.1, momentum=0.9, ns_steps=4)
    for step in range(3):
        stepper.step(step, {step: batch_of(step)}, 0.01)
        twin.grad = weight.grad.clone()
        theirs.step()
    assert (weight - twin).norm() < 0.1 * (weight - start).norm()  # theirs rounds to bf16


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
