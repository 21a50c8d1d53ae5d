import pytest
import torch

from cpc_speech.configs.training import AugmentSettings
from cpc_speech.data.batches import augment
from cpc_speech.model.objectives.base import Inputs
from tests.helpers import same, weights, write_audio


def tones(*hertz):
    return sum(torch.sin(2 * torch.pi * f * torch.arange(16000) / 16000) for f in hertz)[None]


def spectrum(audio):
    return torch.fft.rfft(audio[0] * torch.hann_window(16000)).abs().numpy()


@pytest.mark.parametrize("semitones", [-3.0, 0.0, 2.0])
def test_pitch_moves_and_timing_stays(semitones):
    audio = tones(440) * (torch.arange(16000) > 6000)
    shifted = augment.shift_pitch(audio, torch.tensor([[semitones]]))
    assert spectrum(shifted).argmax() == pytest.approx(440 * 2 ** (semitones / 12), abs=2)
    assert shifted[0, :5400].abs().max() < 1e-3 and shifted[0, 6500:7500].std() > 0.5


@pytest.mark.parametrize(("factor", "length"), [(0.8, 15000), (1.0, 12000), (1.25, 9600)])
def test_speed_moves_pitch_and_length_together(factor, length):
    audio = tones(400) * (torch.arange(16000) < 12000)
    played, lengths = augment.change_speed(audio, torch.tensor([12000]), torch.tensor([[factor]]))
    assert spectrum(played).argmax() == 400 * factor and lengths == length
    assert played[0, length - 50 : length].std() > 0.5 and not played[0, length + 1 :].any()


def test_noise_has_its_ratio():
    audio = tones(300)
    added = augment.add_noise(audio, augment.coloured_noise(audio), torch.tensor([[20.0]])) - audio
    assert added.norm() / audio.norm() == pytest.approx(0.1, rel=1e-3)


def test_reverberation_is_causal_and_falls_60_db_in_its_time():
    impulse = (torch.arange(16000) == 1000).float()[None]
    heard = augment.reverberate(impulse, torch.tensor([[0.5]]))[0]
    assert heard[:1000].abs().max() < 1e-5
    assert 20 * (heard[5001:6001].norm() / heard[1001:2001].norm()).log10() == pytest.approx(-30, abs=2)


def test_band_rejection_spares_the_rest():
    left = spectrum(augment.reject_band(tones(500, 2000), torch.tensor([[1500.0]]), torch.tensor([[2500.0]])))
    assert left[2000] < left[500] / 300 and left[500] == pytest.approx(spectrum(tones(500))[500], rel=0.01)


def test_sides_probability_and_padding():
    audio, lengths = torch.ones(400, 1000) * (torch.arange(1000) < 600), torch.full((400,), 600)
    batch = Inputs(audio, lengths, torch.zeros(400))
    found = augment.Augmenter(AugmentSettings(speed=0, noise_snr=0, probability=0.25))(batch)
    targets, context = found.audio, found.augmented
    assert targets is audio and not context[:, 600:].any()
    assert (context != audio).any(1).float().mean() == pytest.approx(0.25, abs=0.06)
    found = augment.Augmenter(AugmentSettings(speed=0, time_mask=0.01, side="both"))(batch)
    assert found.augmented is None and 140 < (found.audio != audio).sum(1).max() <= 160


def test_each_effect_reaches_training(train):
    write_audio("noises/hum.wav", 2)
    effects = ["speed=0", "pitch=2", "noise_snr=5", "reverb=0.3", "band_reject=900", "time_mask=0.1"]
    runs = [
        [],
        *([f"augment.{effect}"] for effect in effects),
        ["augment.noise_snr=5", "augment.noise_corpus=noises"],
    ]
    for words in runs:
        train("max_steps=2", *words)
    assert not any(same(weights(a), weights(b)) for a in range(1, 9) for b in range(1, a))
