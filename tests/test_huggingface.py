"""Hugging Face encoders as sources, on tiny random models of each type."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file, save_file

from cpc_speech.api import open_source
from cpc_speech.validation.sources.huggingface import HuggingFaceSource
from cpc_speech.validation.threads import torch_threads
from tests.helpers import save_waveform_model, table_of, write_audio, write_corpus

transformers = pytest.importorskip("transformers")

EXTRACT = ["extract", "checkpoint=hf:model", "corpus=corpus", "out=out"]
AUDIO = np.random.default_rng(0).uniform(-0.3, 0.3, 16_000).astype(np.float32)
STABLE = {"do_stable_layer_norm": True, "feat_extract_norm": "layer"}  # as XLS-R has them


def save_whisper(model_class="WhisperForConditionalGeneration"):
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 16}
    settings = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.WhisperConfig(d_model=16, init_std=0.2, **settings)
    model = getattr(transformers, model_class)(config).eval()
    model.save_pretrained("model")
    transformers.WhisperFeatureExtractor().save_pretrained("model")
    return model.get_encoder()


def centred(audio):
    """What a wav2vec 2.0 takes: its frames see 400 samples every 320."""
    return torch.from_numpy(np.pad((audio - audio.mean()) / audio.std(), 40))[None]


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def edit_weights(edit):
    weights = {name: weight.clone() for name, weight in load_file("model/model.safetensors").items()}
    edit(weights)
    save_file(weights, "model/model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("wav2vec2", {}),
        ("wav2vec2", STABLE),
        ("wav2vec2-conformer", {}),
        ("hubert", STABLE),
        ("wavlm", {}),
        ("wavlm", STABLE),
        ("data2vec-audio", {}),
        ("unispeech", STABLE),
        ("unispeech-sat", {}),
        ("sew", {}),
        ("sew-d", {}),
    ],
)
def test_each_layer_is_the_models_own_at_its_stated_rate(model_type, settings):
    model = save_waveform_model(model_type, **settings)
    with torch.no_grad():
        output = model(centred(AUDIO), output_hidden_states=True)
    for layer, expected in enumerate([*output.hidden_states[:2], output.last_hidden_state]):
        source = open_source("hf:model", layer)
        np.testing.assert_allclose(source.features(AUDIO), expected[0], atol=1e-4)
        assert source.frame_rate == expected.shape[1]
        for samples in (0, 1, 321, 5000):
            assert len(source.features(AUDIO[:samples])) == np.ceil(samples * source.frame_rate / 16_000)


def test_the_last_layer_does_not_follow_hidden_states():
    """The setting gives what some versions of transformers do: the last entry is before the norm."""
    save_waveform_model(**STABLE)
    expected = open_source("hf:model").features(AUDIO)
    edit_json("model/config.json", tie_last_hidden_states=False)
    np.testing.assert_array_equal(open_source("hf:model").features(AUDIO), expected)
    np.testing.assert_allclose(expected.mean(1), 0, atol=1e-5)


def test_an_adapter_after_the_encoder_is_left_out():
    save_waveform_model(add_adapter=True)
    assert len(open_source("hf:model").features(AUDIO)) == 50


@pytest.mark.parametrize("model_type", ["wav2vec2", "sew", "whisper"])
def test_a_click_shows_in_the_frames_of_its_time(cpc, model_type):
    save_whisper() if model_type == "whisper" else save_waveform_model(model_type)
    Path("corpus").mkdir()
    # Clicks of both signs, so that the mean stays zero. 33.62 s is the middle of a frame of 40 ms.
    audio = np.zeros(61 * 16_000)
    audio[537_920 - 100 : 537_920 + 100] = np.resize([0.5, 0.5, -0.5, -0.5], 200)
    soundfile.write("corpus/a.wav", audio, 16_000)
    cpc(*EXTRACT, "layer=0")
    frames = np.load("out/a.npy")
    assert len(frames) == 6100
    if model_type == "whisper":  # without its position embedding
        soundfile.write("corpus/a.wav", np.roll(audio, 32_000), 16_000)
        cpc(*EXTRACT, "layer=0")
        frames = frames - np.load("out/a.npy")
    change = np.linalg.norm(frames[3300:3420] - frames[3300], axis=1)
    changed = 3300 + np.flatnonzero(change > 1e-3 * change.max())
    assert changed.min() <= 3361 and changed.max() >= 3362
    assert abs(changed.mean() + 0.5 - 3362) <= (0 if model_type == "whisper" else 2)


@pytest.mark.parametrize("model_class", ["WhisperForConditionalGeneration", "WhisperModel"])
def test_whisper_gives_its_encoders_layers(model_class):
    """The reference is the stock encoder, cut to 3 s: the audio and the silence that it is given."""
    encoder = save_whisper(model_class)
    encoder.config.max_source_positions = 150
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(encoder.embed_positions.weight[:150])
    audio = np.resize(AUDIO, 24_000)
    preprocessor = transformers.WhisperFeatureExtractor()
    spectra = preprocessor(audio, sampling_rate=16_000, max_length=48_160, return_tensors="pt")
    with torch.no_grad():
        output = encoder(spectra.input_features[:, :, 1:], output_hidden_states=True)
    for layer, expected in enumerate([*output.hidden_states[:2], output.last_hidden_state]):
        source = open_source("hf:model", layer)
        np.testing.assert_allclose(source.features(audio), expected[0, :75], atol=1e-4)
        assert len(source.encoder.model.encoder.layers) == layer
    assert not any("decoder" in name for name in source.encoder.model.state_dict())
    assert len(source.features(np.resize(AUDIO, 89 * 16_000 + 1))) == 89 * 50 + 1


@pytest.mark.parametrize("model_type", ["wav2vec2", "wav2vec2-conformer", "whisper"])
def test_bf16_is_close_to_float32_and_the_same_in_any_thread(model_type):
    save_whisper() if model_type == "whisper" else save_waveform_model(model_type)
    exact = HuggingFaceSource("model")
    half = HuggingFaceSource("model", dtype=torch.bfloat16)
    assert half.identity != exact.identity
    assert np.abs(half.features(AUDIO) - exact.features(AUDIO)).mean() < 0.05
    clips = [AUDIO[: 1000 * n] for n in range(1, 17)]
    with ThreadPoolExecutor(4) as pool:
        for clip, frames in zip(clips, pool.map(half.features, clips), strict=True):
            assert frames.dtype == np.float32 and len(frames) == len(exact.features(clip))
            np.testing.assert_array_equal(frames, half.features(clip))


def test_threads_take_whole_utterances_and_leave_out_a_bad_file(cpc, monkeypatch):
    save_waveform_model()
    files = write_corpus(suffix="flac")
    files[0].write_bytes(files[0].read_bytes()[:9000])
    meeting = threading.Barrier(2, timeout=20)
    compute = HuggingFaceSource.compute

    def compute_beside_another(self, table, rows):
        if rows[0] < 2:
            meeting.wait()
        return compute(self, table, rows)

    monkeypatch.setattr(HuggingFaceSource, "compute", compute_beside_another)
    with torch_threads(2):
        assert files[0].name in cpc(*EXTRACT).err
    source = HuggingFaceSource("model")
    for file in files[1:]:
        expected = source.features_every_10_ms(soundfile.read(file, dtype="float32")[0])
        np.testing.assert_allclose(np.load(f"out/{file.stem}.npy"), expected, atol=1e-4)


def test_the_identity_follows_whatever_changes_the_features():
    save_waveform_model()
    identity = open_source("hf:model", 1).identity
    edit_weights(lambda weights: weights.pop("masked_spec_embed"))
    edit_weights(lambda weights: weights.pop("encoder.layers.1.attention.q_proj.bias"))
    assert open_source("hf:model", 1).identity == identity
    edit_json("model/preprocessor_config.json", do_normalize=False)
    assert open_source("hf:model", 1).identity != identity


BIAS = "encoder.layers.0.final_layer_norm.bias"
FAULTS = {
    "are missing": lambda: edit_weights(lambda weights: weights.pop(BIAS)),
    "do not have the shapes": lambda: edit_weights(lambda weights: weights.update({BIAS: torch.ones(3)})),
    "are not finite": lambda: edit_weights(lambda weights: weights[BIAS].fill_(torch.nan)),
    "cannot be loaded": lambda: Path("model/model.safetensors").write_bytes(b"\x10" * 100),
    "at 8000 Hz": lambda: edit_json("model/preprocessor_config.json", sampling_rate=8000),
    "is of type speecht5": lambda: Path("model/config.json").write_text('{"model_type": "speecht5"}'),
}


@pytest.mark.parametrize("model_type", ["wav2vec2", "whisper"])
@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_model_is_refused(refused, model_type, message):
    save_whisper("WhisperModel") if model_type == "whisper" else save_waveform_model()
    write_audio("corpus/a.wav")
    FAULTS[message]()
    assert message in refused(*EXTRACT)


def test_weights_that_the_config_leaves_out_are_refused(refused):
    save_waveform_model(conv_bias=True)
    edit_json("model/config.json", conv_bias=False)
    write_audio("corpus/a.wav")
    assert "have no place" in refused(*EXTRACT)


def test_loading_is_silent_off_a_terminal(cpc, refused):
    save_waveform_model()
    write_audio("corpus/a.wav")
    assert not cpc(*EXTRACT).err
    assert transformers.logging.is_progress_bar_enabled()
    assert "layers 0 to 2" in refused(*EXTRACT, "layer=3")


@pytest.mark.slow
def test_wav2vec2_base_gives_its_hidden_states(cpc):
    name = "facebook/wav2vec2-base-960h"
    audio = table_of(write_audio("corpus/a.wav")).read(0)
    try:
        model = transformers.AutoModel.from_pretrained(name)
    except OSError:
        pytest.skip("the model hub cannot be reached")
    with torch.no_grad():
        output = model(centred(audio), output_hidden_states=True)
    cpc("extract", f"checkpoint=hf:{name}", "layer=6", "corpus=corpus", "out=out")
    np.testing.assert_allclose(np.load("out/a.npy")[::2], output.hidden_states[6][0], atol=1e-3)
    first, last = (open_source(f"hf:{name}", layer) for layer in (0, None))
    np.testing.assert_allclose(first.features(audio), output.hidden_states[0][0], atol=1e-3)
    np.testing.assert_allclose(last.features(audio), output.last_hidden_state[0], atol=1e-3)
    cpc("train", "max_steps=1", "validation.figures=false", "validation.windows=2")  # in the same process
    assert last.identity == open_source(f"hf:{name}", 12).identity
