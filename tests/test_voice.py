"""The stage voice, and the speaker test that follows every stage."""

import math

import numpy as np
import pytest
import torch

from cpc_speech import api
from cpc_speech.api import Inputs, Voice, load_config, load_model
from cpc_speech.model.networks.settings import VoiceSettings
from cpc_speech.model.objectives.settings import SpeakerSettings
from cpc_speech.model.objectives.speaker import SpeakerContrast
from tests.helpers import QUICK, SMALL_VOICE, STUDENT, curve, read, table_of, write_corpus

ONLY_VOICE = [*QUICK, *SMALL_VOICE, "stages=voice"]


def objective_of_voice(*words):
    config = load_config(*SMALL_VOICE, *words)
    return SpeakerContrast(Voice(config.voice), config.speaker)


def bursts(windows, samples):
    return torch.randn(windows, samples) * torch.rand(windows, samples // 160).repeat_interleave(160, 1)


def test_the_loss_matches_one_computed_crop_by_crop():
    objective = objective_of_voice("speaker.margin=0.2", "speaker.scale=7").eval()
    embeddings = torch.nn.functional.normalize(torch.randn(4, 6).repeat(2, 1) + torch.randn(8, 6), dim=1)
    objective.encoder.register_forward_hook(lambda *_: embeddings)
    totals = objective(Inputs(bursts(4, 9600), torch.tensor([9600, 0, 9600, 4000]), torch.zeros(4)))

    usable = [0, 2, 3, 4, 6, 7]  # the early crops, then the late ones, without those of the bad window
    losses, correct = [], []
    for crop in usable:
        partner = (crop + 4) % 8
        positive = float(embeddings[crop] @ embeddings[partner])
        negatives = [float(embeddings[crop] @ embeddings[other]) for other in usable if other % 4 != crop % 4]
        own = math.exp(7 * (positive - 0.2))
        losses.append(-math.log(own / (own + sum(math.exp(7 * cosine) for cosine in negatives))))
        correct.append(positive > max(negatives))
    assert 0 < sum(correct) < 6
    assert totals["loss"].tolist() == pytest.approx([sum(losses), 6], rel=1e-5)
    assert totals["accuracy"].tolist() == [sum(correct), 6]
    assert totals["accuracy.chance"].tolist() == pytest.approx([6 / 5, 6])


def test_it_hears_the_augmented_audio_and_simulates_no_channel_in_validation():
    """The windows are one crop long, so that nothing else is drawn at random."""
    objective = objective_of_voice().eval()
    batch = Inputs(bursts(4, 3200), torch.full((4,), 3200), torch.zeros(4))
    other = batch._replace(audio=bursts(4, 3200))
    loss = objective(batch)["loss"]
    assert torch.equal(objective(other._replace(augmented=batch.audio))["loss"], loss)
    assert not torch.equal(objective(other)["loss"], loss)
    assert not torch.equal(objective.train()(batch)["loss"], loss)


def test_equal_embeddings_score_chance():
    objective = objective_of_voice().eval()
    objective.encoder.head.weight.data.zero_()
    totals = objective(Inputs(bursts(4, 9600), torch.full((4,), 9600), torch.zeros(4)))
    torch.testing.assert_close(totals["loss"], totals["loss.chance"])


def test_the_two_crops_are_different_stretches_of_their_own_windows_speech():
    objective = objective_of_voice().eval()
    crops = []
    objective.model.spectrogram.register_forward_pre_hook(lambda _, inputs: crops.extend(inputs[0]))
    audio = torch.randn(3, 19200)
    audio[1, :9600] *= 1e-4  # a long pause
    audio[2, 9600:] = 0
    objective(Inputs(audio, torch.tensor([19200, 19200, 9600]), torch.zeros(3)))
    for window, early, late in zip(audio, crops[:3], crops[3:], strict=True):
        starts = [window.numpy().tobytes().find(crop.numpy().tobytes()) // 4 for crop in (early, late)]
        assert starts[0] >= 0 and starts[1] - starts[0] >= len(early) == 3200
        assert early.std() > 0.8 and late.std() > 0.8


CHANGES = [
    *(
        f"speaker.{word}"
        for word in ("batch_size=3", "learning_rate=0.01", "crop=0.3", "margin=0.5", "scale=5")
    ),
    *(f"speaker.{word}" for word in ("reverb=1", "noise=1", "equalisation=1", "telephone=1")),
    *(f"voice.{word}" for word in ("layers=2", "width=12", "embedding_dim=5", "normalise_over=audible")),
    *(f"voice.{word}" for word in ("components=3", "supervector_dim=0", "supervector_gain=2")),
]


def test_each_setting_changes_the_trained_voice():
    file = write_corpus(speakers=2)[0]
    keys = {f"voice.{key}" for key in VoiceSettings.model_fields}
    keys |= {f"speaker.{key}" for key in SpeakerSettings.model_fields}
    assert {word.partition("=")[0] for word in CHANGES} == keys

    def voice_after(*words):
        config = load_config(*ONLY_VOICE, "corpus=corpus", "max_steps=2", "validation.windows=2", *words)
        return api.train(config).model.embed(file).tolist()

    usual = voice_after()
    assert voice_after() == usual
    assert [word for word in CHANGES if voice_after(word) == usual] == []


def test_gradient_steps_teach_it_who_speaks(cpc):
    sizes = ["voice.width=32", "voice.embedding_dim=32", "speaker.batch_size=16", "speaker.crop=0.4"]
    cpc("train", *ONLY_VOICE, *sizes, "voice.supervector_dim=0", "validation.windows=64", "max_steps=100")
    accuracy = curve(1, "speaker.accuracy")
    assert accuracy[100] > accuracy[0] + 0.1
    assert read(1, "run")["result"] == min(curve(1, "loss.valid").values()) < 0.9 * curve(1, "loss.valid")[0]


@pytest.mark.parametrize("recipe", ["streaming", "modified", "paper"])
def test_any_recipe_may_add_it(train, cpc, recipe):
    file = write_corpus()[0]
    train(recipe, *SMALL_VOICE, "stages=[cpc, voice]", "corpus=corpus", "max_steps=3")
    cpc("embed", "checkpoint=1", "corpus=corpus", "out=out")
    model = load_model("logs/1")
    assert model.streams and model.layers[:2] == ("context", "voice")
    np.testing.assert_allclose(np.load("out/s0u0.npy"), model.networks["voice"].embed(file), atol=1e-5)


def test_the_speaker_test_scores_the_layer_being_learnt_and_every_trained_one(three_parts):
    learnt = curve(three_parts, "speaker.accuracy")
    layers = ("context", "encoder", "phones", "voice")
    context, encoder, phones, voice = (curve(three_parts, f"speaker.accuracy_{layer}") for layer in layers)
    in_cpc = [step for step in learnt if step not in phones]
    in_rounds = [step for step in phones if step not in voice]
    assert context.keys() == encoder.keys() == learnt.keys() and context != encoder
    assert in_cpc and in_rounds and max(in_cpc) < min(in_rounds) <= max(in_rounds) < min(voice)
    assert all(learnt[step] == context[step] for step in in_cpc)
    assert all(learnt[step] == phones[step] for step in in_rounds)
    assert {context[step] for step in phones} == {context[max(in_cpc)]}  # a finished part stays as it is
    assert learnt[12] != voice[12]  # the encoder alone, without the mixture


@pytest.mark.parametrize("layer", ["phones", "voice", "context"])
def test_a_dc_offset_changes_no_features(three_parts, demo, layer):
    model = load_model(three_parts)
    audio = table_of(demo).read(0)
    expected = model.features(audio, layer=layer)
    # In a 16-bit file the offset is a whole number of steps, so that some samples become exactly zero.
    for offset in (0.02, 655 / 32768):
        np.testing.assert_allclose(model.features(audio + offset, layer=layer), expected, atol=1e-3, rtol=0)
    assert not (audio + 655 / 32768).all()


@pytest.mark.parametrize(
    ("section", "layer"), [("model", "context"), ("student", "phones"), ("voice", "voice")]
)
def test_only_normalise_over_speech_ignores_a_dc_offset_and_a_long_pause(
    train, three_parts, demo, section, layer
):
    train(*STUDENT, f"{section}.normalise_over=audible", "max_steps=3")
    audio = table_of(demo).read(0)
    pause = np.random.default_rng(0).normal(0, 1e-4, 6 * 16_000).astype(np.float32)

    def change(run, altered):
        model = load_model(run)
        before, after = (model.features(x, layer=layer)[:50] for x in (audio, altered))
        return np.linalg.norm(after - before) / np.linalg.norm(before)

    for altered in (audio + 0.02, np.concatenate([audio, pause])):
        assert 3 * change(three_parts, altered) < change("logs/1", altered)
