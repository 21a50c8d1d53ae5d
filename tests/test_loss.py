import math

import pytest
import torch
from scipy.stats import chisquare

from benchmarks.oracle import errors
from cpc_speech.model.layers.dropout import dropout
from cpc_speech.model.layers.predictors import _causal_attention
from cpc_speech.model.objectives.base import Inputs, as_metrics
from cpc_speech.model.objectives.infonce import CORRECT, COUNT, LOSS, InfoNCE, draw_candidates, name_sums
from cpc_speech.model.objectives.settings import LossSettings
from cpc_speech.training.process.hardware import Hardware
from tests.helpers import VARIANTS, config_of, objective_of

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "words",
    [
        [],
        ["paper"],
        ["modified", "loss.negatives=20"],
        ["modified", "loss.positions=6"],
        ["modified", "loss.positions=0"],
        ["paper", "model.context_layers=2", "loss.offset=auto"],
        ["model.stride=1", "loss.negatives=5", "model.slow_span=9"],
    ],
)
@pytest.mark.parametrize(
    ("precision", "limits"),
    [("fp32", (1e-5, 1e-4, 1e-5)), ("bf16", (1e-3, 0.15, 0.02)), ("fp16", (1e-4, 0.1, 0.01))],
)
def test_loss_and_gradients_match_the_plain_model(words, precision, limits):
    found = errors(
        config_of(*words, "model.width=64", "model.context_dim=64"), Hardware(CPU, precision), batch=6
    )
    assert all(error < limit for error, limit in zip(found, limits, strict=True)), found


@pytest.mark.parametrize("words", [["paper"], ["paper", "model.stride=2"], ["model.stride=1"]])
def test_convolutions_of_any_stride_match_the_plain_model(words):
    loss, gradient, _ = errors(config_of(*words), Hardware(CPU, "fp32"), batch=3)
    assert loss < 1e-5 and gradient < 1e-4


def one_hot_task(time, batch, **settings):
    """Every step is its own direction, and the predictor is told which lies one step ahead."""
    dim = batch * time
    loss = InfoNCE(dim, dim, LossSettings(target_dim=0, temperature=0.01, offset=0, dropout=0, **settings))
    z = torch.eye(dim).view(batch, time, dim)
    with torch.no_grad():
        loss.predictor.maps.weight.zero_()[:dim] = torch.eye(dim).roll(1, 0)
    return loss, z


@pytest.mark.parametrize("pool", ["window", "speaker", "batch"])
def test_the_positive_is_never_a_negative(pool):
    loss, z = one_hot_task(8, 4, steps=1, negatives=5, negatives_from=pool)
    for _ in range(50):
        totals = loss(z, z, torch.tensor([8, 8, 5, 8]), torch.tensor([0, 0, 1, 1]))
        assert totals[LOSS] == 0 and totals[CORRECT] == totals[COUNT] == 25


def test_accuracy_is_reported_for_each_step():
    loss, z = one_hot_task(8, 2, steps=3, negatives_from="window")
    totals = loss(z, z, torch.tensor([8, 8]), torch.zeros(2))
    assert (totals[CORRECT] / totals[COUNT]).tolist() == [1, 1 / 8, 1 / 8]  # all tie beyond step 1
    report = as_metrics(name_sums({"main": totals}), "valid")
    assert [report[f"prediction.valid_step_0{step}"] for step in (1, 2, 3)] == [1, 1 / 8, 1 / 8]
    assert report["accuracy.valid"] == pytest.approx(1.25 / 3)


def test_every_other_step_of_the_pool_is_as_likely_a_negative():
    loss, z = one_hot_task(4, 3, steps=1, negatives=2, negatives_from="speaker")
    loss.predictor.maps.weight.data.zero_()
    used = torch.zeros(12)
    for _ in range(1500):
        loss.zero_grad()
        # The gradient of the first prediction's loss marks the candidates that it scored.
        context = torch.zeros_like(z).index_put((torch.tensor(0),) * 3, torch.tensor(1.0))
        loss(z, context, torch.tensor([4, 4, 3]), torch.tensor([7, 2, 7]))[LOSS].sum().backward()
        used += loss.predictor.maps.weight.grad[:, 0] > 0
    eligible = [0, 2, 3, 8, 9, 10]  # not the positive (1), another speaker (4 to 7) or padding (11)
    assert used[eligible].sum() == used.sum() == 3000
    assert chisquare(used[eligible]).pvalue > 0.001


def test_candidates_are_distinct_valid_and_of_their_pool():
    for _ in range(50):
        lengths, pools = torch.randint(0, 7, (5,)), torch.randint(-2, 2, (5,))
        valid = torch.arange(6) < lengths[:, None]
        drawn, sizes = draw_candidates(valid, pools, 4)
        for row, size in enumerate(sizes.tolist()):
            own = drawn[row, : min(size, 4)]
            assert size == lengths[pools == pools[row]].sum() and len(own.unique()) == len(own)
            assert valid.flatten()[own].all() and (pools[own // 6] == pools[row]).all()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("pool", ["window", "batch"])
def test_a_constant_encoder_scores_chance(precision, pool):
    loss = InfoNCE(8, 8, LossSettings(steps=4, target_dim=8, negatives=10, negatives_from=pool))
    z = torch.randn(8).expand(4, 30, 8)
    with Hardware(CPU, precision).autocast():
        totals = loss(z, torch.randn(4, 30, 8), torch.full((4,), 30), torch.zeros(4))
    assert (totals[LOSS].sum() / totals[COUNT].sum()).item() == pytest.approx(math.log(11), abs=1e-4)
    assert (totals[CORRECT].sum() / totals[COUNT].sum()).item() == pytest.approx(1 / 11)


@pytest.mark.parametrize("words", VARIANTS.values(), ids=VARIANTS)
def test_padding_is_no_target_no_negative_and_in_no_mean(words):
    objective, results = objective_of(*words), []
    lengths, audio = torch.tensor([5120, 2560, 0]), torch.randn(3, 5120)
    for filling in (0, 5):
        audio[1, 2560 + objective.model.reach[1] :] = audio[2] = filling
        torch.manual_seed(0)
        results.append(objective(Inputs(audio, lengths, torch.zeros(3))))
    torch.testing.assert_close(*results)
    steps, nearest = 2560 // objective.model.hop, objective.losses["main"].nearest
    origins = 2 * steps - nearest - objective.settings.steps + 1
    assert results[0]["prediction.step"][1, 0] == origins + min(origins, steps - nearest)


def test_dropout_keeps_the_mean_and_differs_between_rows_and_calls():
    ones = torch.ones(4, 100_000, requires_grad=True)
    first, second = (dropout(ones, 0.1) for _ in range(2))
    assert (first == 0).float().mean() == pytest.approx(0.1, abs=0.005)
    assert first.mean().item() == pytest.approx(1, abs=0.005)
    for one, other in [(first, second), (first[0], first[1]), (first[:, 1:], first[:, :-1])]:
        assert ((one == 0) & (other == 0)).float().mean() == pytest.approx(0.01, abs=0.002)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), ones)[0], first.detach())


def test_attention_with_dropout_is_the_fused_one_as_the_rate_vanishes():
    query, key, value = torch.randn(3, 2, 8, 9, 4)
    torch.testing.assert_close(
        _causal_attention(query, key, value, 1e-12, None), _causal_attention(query, key, value, 0, None)
    )
