import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import soundfile
import torch

from cpc_speech.api import CPC, Contrastive, load_config
from cpc_speech.configs.training import AugmentSettings, OptimSettings
from cpc_speech.model import load_model
from cpc_speech.model.errors import InputError
from cpc_speech.model.export import to_onnx
from cpc_speech.model.features import pieces
from cpc_speech.model.features.streaming import BatchStream
from cpc_speech.model.layers.context import SpanAttentionLayer
from cpc_speech.model.layers.convolution import convolve
from cpc_speech.model.layers.frontend import FRONTENDS, Frontend, LogMel
from cpc_speech.validation.sources.baselines import baselines
from cpc_speech.validation.sources.network import NetworkSource
from tests.helpers import ROOT, VARIANTS, config_of, objective_of

every_variant = pytest.mark.parametrize("words", VARIANTS.values(), ids=VARIANTS)


def model_of(words):
    model = objective_of(*words).model
    for name, weight in model.named_parameters():
        if "bias" in name:  # with zero biases, silence would pass for each layer's padding
            weight.data.normal_(0, 0.3)
    return model


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32) / 3


def test_paper_recipe_has_the_papers_layers():
    objective = objective_of("paper", "model.width=512", "model.context_dim=256")
    convs = [tuple(w.shape) for w in objective.model.encoders.parameters() if w.ndim == 3]
    assert convs == [(512, 10, 1), (512, 8, 512), (512, 4, 512), (512, 4, 512), (512, 4, 512)]
    assert sum(w.numel() for w in objective.parameters()) == 5_250_560 + 591_360 + 12 * 256 * 512
    assert objective.model.reach == (153, 152)


def test_the_published_recipes_keep_their_settings_and_sizes():
    paper, modified = load_config("paper"), load_config("modified")
    for config in (paper, modified):
        assert (config.data.window, config.batch_size, config.learning_rate) == (20480, 8, 2e-4)
        assert (config.loss.steps, config.loss.offset, config.model.stride) == (12, 0, 1)
        assert (config.optim, config.augment) == (OptimSettings(), AugmentSettings())
    assert (paper.loss.negatives, paper.loss.negatives_from, paper.loss.temperature) == (10, "batch", 1)
    loss = modified.loss
    assert (loss.negatives, loss.negatives_from, loss.temperature, loss.dropout) == (128, "speaker", 256, 0.1)
    objective = Contrastive(CPC(modified.model), loss)
    encoder = 256 * (10 + 256 * (8 + 4 + 4 + 4)) + 5 * 3 * 256
    predictor = 4 * 256 * 256 + 32 * 116 + 2 * 256 * 2048 + 2048 + 256 + 4 * 256
    assert sum(w.numel() for w in objective.parameters()) == encoder + 8 * 256 * 257 + 12 * predictor


def test_a_new_front_end_needs_only_what_the_manual_says(monkeypatch):
    class Halved(Frontend):
        def __init__(self, settings):
            super().__init__(40)
            self.mels = LogMel(settings)

        def measure(self, audio):
            return self.mels.measure(audio)[..., ::2]

    monkeypatch.setitem(FRONTENDS, "halved", Halved)
    model, audio = CPC(config_of().model.model_copy(update={"frontend": "halved"})).eval(), noise(5000)
    whole = model(torch.from_numpy(audio)[None], "context")[0].detach()
    np.testing.assert_allclose(model.features(audio, layer="context"), whole, atol=1e-4)


@every_variant
def test_context_ignores_the_future_and_other_rows_in_train_mode(words):
    model = model_of(words).train()
    audio = torch.randn(2, 6400, requires_grad=True)
    frame = 16
    model(audio)[0, frame].sum().backward()
    heard = audio.grad[0].nonzero().max().item()
    limit = 160 * (frame + 1) + model.lookahead
    assert limit - 3 <= heard < limit
    assert not audio.grad[1].any()


@every_variant
@pytest.mark.parametrize("layer", ["context", "encoder"])
def test_alone_batched_chunked_and_streamed_features_agree(words, layer, monkeypatch):
    model, audio = model_of(words).eval(), noise(21_013)
    whole = model(torch.from_numpy(audio)[None], layer)[0].detach().numpy()
    assert whole.shape == (len(audio) // 160, model.dim(layer))

    batch = np.stack([np.pad(audio, (0, 4000)), noise(25_013)])
    batched = BatchStream(model, layer, 2).push(batch, last=True)[0, : len(whole)]
    stream, cuts = model.stream(layer=layer), np.sort(np.random.default_rng(1).integers(len(audio), size=40))
    streamed = np.concatenate([*map(stream.push, np.split(audio, [0, 1, *cuts])), stream.finish()])
    alone = model.features(audio, layer=layer)
    monkeypatch.setattr(pieces, "LONGEST_PIECE", 1)
    for other in (alone, batched, streamed, model.features(audio, layer=layer)):
        np.testing.assert_allclose(other, whole, atol=1e-4, rtol=0)


@every_variant
def test_onnx_agrees_at_other_lengths_and_batches(words):
    model = model_of(words).eval()
    session = onnxruntime.InferenceSession(to_onnx(model, "context"))
    for shape in [(1, 160), (3, 4801), (1, 40_000)]:
        audio = noise(*shape)
        expected = np.stack([model.features(row) for row in audio])
        np.testing.assert_allclose(session.run(None, {"audio": audio})[0], expected, atol=1e-3, rtol=0)


def test_cepstra_are_standardised_and_the_untrained_baseline_hears_the_same():
    model, clips = model_of(["model.cepstra=5"]), torch.randn(6, 8000) * torch.rand(6, 1)
    model.calibrate(list(clips))
    for network in (model, baselines(NetworkSource(model))["untrained"].network):
        cepstra = network.cepstra["main"](network.frontend(clips)).flatten(0, 1)
        torch.testing.assert_close(cepstra.mean(0), torch.zeros(5), atol=1e-4, rtol=0)
        torch.testing.assert_close(cepstra.std(0), torch.ones(5), atol=1e-4, rtol=0)


@pytest.mark.parametrize("samples", [0, 159, 160, 319, 320, 481])
def test_n_samples_give_n_over_160_frames(samples):
    for words in ([], ["paper"]):
        assert len(model_of(words).eval().features(noise(samples))) == samples // 160


def test_files_arrays_and_streams_at_another_rate_agree():
    model, audio = model_of([]).eval(), noise(44_100, 2).clip(-1, 0.99)
    pcm = (audio * 32768).astype(np.int16)
    soundfile.write("a.wav", pcm, 44_100)
    expected, stream = model.features("a.wav"), model.stream(44_100)
    streamed = np.concatenate([*map(stream.push, np.array_split(pcm, 13)), stream.finish()])
    for other in (
        model.features(pcm, 44_100),
        model.features(torch.from_numpy(pcm.T / 32768), 44_100),
        streamed,
    ):
        np.testing.assert_allclose(other, expected, atol=1e-4)
    with pytest.raises(InputError, match="finished"):
        stream.push(pcm)
    with pytest.raises(InputError, match="NaN"):
        model.features(np.array([np.nan]))


def test_state_does_not_leak_from_one_call_into_the_next():
    model = model_of([]).eval()
    first = model.features(noise(3200))
    model.stream().push(noise(9000) * 3)
    np.testing.assert_array_equal(model.features(noise(3200)), first)


def test_span_attention_matches_attention_one_step_at_a_time():
    layer, x = SpanAttentionLayer(16, span=4), torch.randn(1, 11, 16)
    normed = layer.norm(x[0])
    query, (key, value) = (
        layer.query(normed).view(11, 8, 2),
        layer.key_value(normed).view(11, 2, 8, 2).unbind(1),
    )
    mixed = torch.zeros(11, 8, 2)
    for t in range(11):
        past = torch.arange(max(0, t - 3), t + 1)
        for head in range(8):
            scores = key[past, head] @ query[t, head] / 2**0.5 - (t - past) / 2 ** (head + 1)
            mixed[t, head] = scores.softmax(0) @ value[past, head]
    expected = x[0] + layer.output(mixed.flatten(1))
    torch.testing.assert_close(layer(x, None)[0][0], expected + layer.feedforward(expected))


@every_variant
def test_auto_offset_is_the_least_without_overlap(words):
    config = config_of(*words, "loss.offset=auto", "loss.steps=1")
    model, skipped = model_of(words), config.loss.skipped(config.model)

    def heard(step):
        audio = torch.randn(1, 20 * model.hop, requires_grad=True)
        model.encode(audio)[0][0, step].sum().backward()
        return set(audio.grad[0].nonzero().flatten().tolist())

    assert not heard(5) & heard(6 + skipped) and heard(5) & heard(5 + skipped)


def test_load_model_needs_neither_sacred_nor_the_rest_of_the_repository(trained):
    script = (
        "import sys, model.settings; assert 'torch' not in sys.modules\n"
        f"print(model.load_model({str(trained / 'best.safetensors')!r}).features([0.0] * 800).shape)\n"
        "assert not {'sacred', 'data', 'configs', 'tracking', 'training'} & set(sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "(5, 64)\n"
    assert not load_model(trained).training


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "dilation"), [(10, 5, 3, 1), (2, 1, 1, 1), (3, 1, 4, 4), (3, 1, 0, 2)]
)
def test_both_forms_of_convolution_match_pytorchs(batch, kernel, stride, padding, dilation):
    x, weight, bias = torch.randn(batch, 40, 3), torch.randn(5, kernel, 3), torch.randn(5)
    expected = torch.conv1d(x.mT, weight.mT, bias, stride, padding, dilation).mT
    torch.testing.assert_close(
        convolve(x, weight, bias, stride, padding, dilation), expected, atol=1e-5, rtol=0
    )
