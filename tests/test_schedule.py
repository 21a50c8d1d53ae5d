"""The learning rate, as a function and as each stage of a run applies it."""

import pytest

from cpc_speech.configs.training import OptimSettings
from cpc_speech.training.loop.schedule import learning_rate
from cpc_speech.training.step.optimiser import Optimiser
from tests.helpers import STUDENT, curve, write_corpus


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


def test_the_linear_schedule_warms_up_holds_and_decays():
    linear = OptimSettings(schedule="linear", warmup=10)
    rates = [learning_rate(step, 100, 1, 2.0, linear) for step in (0, 4, 9, 40, 70, 100)]
    assert rates == pytest.approx([0.2, 1, 2, 2, 1.04, 0.04])


def test_each_stage_has_a_schedule_of_its_own_which_the_optimiser_follows(train, monkeypatch):
    applied = []
    step = Optimiser.step

    def noted(optimiser, scaler):
        (adam_rate,) = {group["lr"] for group in optimiser.adam.param_groups}
        applied.append((adam_rate, optimiser.muon_rate.item()))
        return step(optimiser, scaler)

    monkeypatch.setattr(Optimiser, "step", noted)
    write_corpus()
    shares = ["shares.cpc=1", "shares.student=2", "shares.voice=1", "clusters.rounds=2"]
    rates = ["learning_rate=0.01", "optim.warmup=2", "optim.muon=3", "speaker.learning_rate=0.004"]
    train(*STUDENT, *shares, *rates, "corpus=corpus", "max_steps=20", "log_every=1")
    shape = [0.5, 1, 1, 0.4 / 0.6 + 0.02, 0.2 / 0.6 + 0.02]
    before_voice = 3 * [0.01 * share for share in shape]
    of_voice = [0.004 * step / 20 for step in range(1, 6)]  # it has its own warm-up and Muon
    adam_rates, muon_rates = zip(*applied, strict=True)
    assert list(curve(1, "optim.learning_rate").values()) == pytest.approx(before_voice + of_voice)
    assert adam_rates == pytest.approx(before_voice + of_voice)
    assert muon_rates == pytest.approx([3 * rate for rate in before_voice] + [5 * rate for rate in of_voice])
