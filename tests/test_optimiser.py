"""One step: gradients, AdamW and Muon, steps that are skipped or split, and averaged weights."""

import math
from unittest import mock

import pytest
import torch
from torch import nn

from cpc_speech import api
from cpc_speech.configs.training import OptimSettings
from cpc_speech.data.batches.augment import Augmenter
from cpc_speech.model.objectives.base import Inputs
from cpc_speech.training.process.hardware import Hardware
from cpc_speech.training.step.stepper import Stepper
from tests.helpers import STUDENT, TINY, config_of, objective_of, same, weights, write_corpus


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


def test_the_average_soon_forgets_the_first_weights():
    stepper = stepper_of(ema=0.999)
    start = stepper.weights[0].detach().clone()
    stepper.step(0, {0: batch_of(0)}, 0.1)
    torch.testing.assert_close(next(stepper.result.parameters()), 0.1 * start + 0.9 * stepper.weights[0])


def test_model_files_hold_the_averaged_weights(train):
    train("max_steps=20", "optim.ema=0.9")
    stored = torch.load("logs/1/checkpoints/step-20.pt")["stepper"]
    published = {
        name.replace("parts.cpc.", "model.").removeprefix("objective."): tensor
        for name, tensor in weights(1).items()
        if name != "seen"
    }
    assert same(published, stored["averaged"]) and not same(published, stored["weights"])


class NormalisedCPC(api.CPC):
    def make_encoder(self, channels, settings):
        return nn.Sequential(super().make_encoder(channels, settings), OverChannels(settings.width))


class OverChannels(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.mT).mT


def test_averaged_weights_come_with_a_batch_norms_latest_statistics():
    config = api.load_config(*TINY, "optim.ema=0.9", "max_steps=5")
    published = api.train(config, "run", network=NormalisedCPC).model.main.encoders["main"][1]
    latest = torch.load("run/checkpoints/step-5.pt")["stepper"]["weights"]
    assert published.num_batches_tracked == 5 and published.running_mean.any()
    assert torch.equal(published.running_var, latest["model.encoders.main.1.running_var"])
    assert not torch.equal(published.weight, latest["model.encoders.main.1.weight"])


@pytest.mark.parametrize(
    "name", ["contexts.main.rnn.weight_hh_l0", "encoders.main.layers.0.weight"], ids=["tall", "wide"]
)
def test_muon_matches_pytorchs_own_in_float32(name):
    stepper = stepper_of(muon=1, weight_decay=0.1)
    weight = stepper.objective.model.get_parameter(name)
    start = weight.detach().flatten(1).clone()
    twin = nn.Parameter(start.clone())
    theirs = torch.optim.Muon([twin], 0.01, 0.1, momentum=0.9, ns_steps=4)
    for step in range(3):
        stepper.step(step, {step: batch_of(step)}, 0.01)
        twin.grad = weight.grad.flatten(1).clone()
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):  # theirs would round
            theirs.step()
    assert (weight.flatten(1) - twin).norm() < 1e-3 * (twin - start).norm()


def test_muon_takes_the_hidden_matrices_in_every_stage_and_adamw_the_rest(train):
    write_corpus()
    train(*STUDENT, "corpus=corpus", "max_steps=3")
    outputs = {1: [], 2: ["model.head.weight"], 3: ["model.encoder.head.weight"]}
    for step, output_layers in outputs.items():
        stored = torch.load(f"logs/1/checkpoints/step-{step}.pt")["stepper"]
        by_adam = stored["optimiser"]["adam"].keys()
        by_muon = stored["optimiser"]["momenta"].keys()
        assert by_muon and all(stored["weights"][name].ndim > 1 for name in by_muon)
        matrices = [name for name in by_adam if stored["weights"][name].ndim > 1]
        assert matrices == output_layers


@pytest.mark.parametrize("muon", [0, 1])
def test_weight_decay_shrinks_every_matrix_and_nothing_else(muon):
    plain = stepper_of(muon=muon, weight_decay=0)
    decayed = stepper_of(muon=muon, weight_decay=1)
    starts = [weight.detach().clone() for weight in plain.weights]
    for stepper in (plain, decayed):
        stepper.step(0, {0: batch_of(0)}, 0.1)
    for start, without, with_decay in zip(starts, plain.weights, decayed.weights, strict=True):
        torch.testing.assert_close(without - with_decay, 0.1 * start * (start.ndim > 1))


def test_an_overflow_in_one_of_muons_matrices_lowers_the_loss_scale():
    stepper = stepper_of("fp16", muon=5)
    stepper.scaler = torch.amp.GradScaler("cpu", init_scale=8)
    assert stepper.step(0, {0: batch_of(0)}, 1e-3).gradient_norms.isfinite().all()
    assert stepper.scaler.get_scale() == 8
    stepper.optimiser.by_muon[0].weight.register_hook(lambda gradient: gradient * math.inf)
    stepper.step(1, {1: batch_of(1)}, 1e-3)
    assert stepper.scaler.get_scale() == 4


def test_the_loss_scale_does_not_reach_the_gradients():
    scaled = stepper_of("fp16", muon=5)
    scaled.scaler = torch.amp.GradScaler("cpu", init_scale=256)
    found = scaled.step(0, {0: batch_of(0)}, 0.0).gradient_norms
    expected = stepper_of(muon=5).step(0, {0: batch_of(0)}, 0.0).gradient_norms
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0)


def test_after_running_out_of_memory_later_steps_stay_split():
    stepper = stepper_of()
    backward = stepper.backward
    sizes = []

    def limited(share, audio, *rest):
        sizes.append(len(audio))
        if len(audio) > 2:
            raise torch.OutOfMemoryError
        return backward(share, audio, *rest)

    stepper.backward = limited
    for step in range(3):
        stepper.step(step, {step: batch_of(step)}, 0.0)
    assert sizes == [4] + 6 * [2]
