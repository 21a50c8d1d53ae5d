"""ONNX, `model(audio)` and `features` are one function, at any length."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from cpc_speech.api import load_finetuned, load_model, to_onnx
from cpc_speech.model.features import pieces
from tests.helpers import SMALL_HEAD, TINY, for_finetuning, table_of, write_corpus

SECOND = 16_000
LAYERS = ["phones", "student", "voice", "voice.embedding", "voice.supervector", "context", "encoder"]
AROUND_30_S = [30 * SECOND, 30 * SECOND + 1, 31 * SECOND + 479, 60 * SECOND + 161]


@pytest.fixture(scope="module")
def speech(demo):
    table = table_of(demo)
    return np.concatenate([table.read(row) for row in range(0, len(table), 3)])


def session_of(content):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(content, options)


def with_digital_silence(speech):
    """Before, within and after the speech; then nothing else."""
    silence = np.zeros(SECOND // 2, np.float32)
    parts = [silence, speech[:SECOND], silence, speech[SECOND : 2 * SECOND], silence]
    return [np.concatenate(parts), silence]


def assert_all_agree(model, layer, clips):
    session = session_of(to_onnx(model, layer))
    for audio in clips:
        expected = model.features(audio, layer=layer)
        assert expected.shape == (len(audio) // 160, model.dim(layer))
        with torch.no_grad():
            called = model(torch.from_numpy(audio)[None], layer)
        (exported,) = session.run(["features"], {"audio": audio[None]})
        np.testing.assert_allclose(called[0], expected, atol=1e-3, rtol=0)
        np.testing.assert_allclose(exported[0], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("layer", LAYERS)
def test_every_layer_agrees_in_pieces_and_on_digital_silence(three_parts, speech, monkeypatch, layer):
    monkeypatch.setattr(pieces, "LONGEST_PIECE", 2 * SECOND)
    lengths = [160, 2 * SECOND, 2 * SECOND + 1, 4 * SECOND - 1, 4 * SECOND + 161, 7 * SECOND + 479]
    clips = [speech[:samples] for samples in lengths]
    assert_all_agree(load_model(three_parts), layer, clips + with_digital_silence(speech))


def test_a_streaming_model_agrees_past_30_seconds(trained, speech):
    clips = [speech[: 31 * SECOND + 479], *with_digital_silence(speech)]
    assert_all_agree(load_model(trained), "context", clips)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layer"),
    [
        *(("pretrained", layer) for layer in ("phones", "voice", "context", "encoder")),
        *(("distilled", layer) for layer in ("phones", "voice")),
    ],
)
def test_the_package_agrees_past_30_seconds_and_on_digital_silence(speech, layer, name):
    assert len(speech) > max(AROUND_30_S)
    clips = [speech[:samples] for samples in AROUND_30_S]
    assert_all_agree(load_model(name), layer, clips + with_digital_silence(speech))


PEAK_MEGABYTES = """
import re, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
audio = numpy.random.default_rng(0).standard_normal((1, 600 * 16000), numpy.float32)
(features,) = onnxruntime.InferenceSession("model.onnx", options).run(None, {"audio": audio})
assert features.shape[1] == 60_000
print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("layer", ["phones", "voice"])
def test_ten_minutes_take_under_a_gigabyte(layer):
    Path("model.onnx").write_bytes(to_onnx(load_model("pretrained"), layer))
    assert int(subprocess.check_output([sys.executable, "-c", PEAK_MEGABYTES])) < 1000


def test_a_fine_tuned_run_exports_its_logits_and_vocabulary(cpc, finetuned, speech, monkeypatch):
    monkeypatch.setattr(pieces, "LONGEST_PIECE", 2 * SECOND)
    assert "also gives logits" in cpc("export", f"checkpoint={finetuned}", "out=model.onnx").out
    session = session_of("model.onnx")
    recogniser = load_finetuned(finetuned)
    vocabulary = json.loads(session.get_modelmeta().custom_metadata_map["vocabulary"])
    assert (vocabulary["kind"], "".join(vocabulary["symbols"])) == ("characters", " 0123ab")
    for samples in (320, SECOND + 1, 4 * SECOND, 5 * SECOND + 479):
        batch = np.stack([speech[:samples], speech[-samples:]])
        features, logits = session.run(["features", "logits"], {"audio": batch})
        assert logits.shape == (2, samples // 320, 8)
        np.testing.assert_allclose(logits[1], recogniser.logits(batch[1]), atol=1e-3, rtol=0)
        np.testing.assert_allclose(features[1], load_model(finetuned).features(batch[1]), atol=1e-3, rtol=0)


@pytest.mark.parametrize("recipe", ["streaming", "modified"])
def test_a_classifier_on_cpc_exports_its_logits(cpc, speech, recipe):
    lines = [f"{file},{'ab'[number % 2]}" for number, file in enumerate(write_corpus())]
    Path("a.csv").write_text("\n".join(["path,mood", *lines]))
    cpc("finetune", *for_finetuning(TINY), recipe, "corpus=a.csv", "label=mood", *SMALL_HEAD, "max_steps=1")
    cpc("export", "checkpoint=1", "out=model.onnx")
    (logits,) = session_of("model.onnx").run(["logits"], {"audio": speech[None, :20_001]})
    np.testing.assert_allclose(logits[0], load_finetuned("logs/1").logits(speech[:20_001]), atol=1e-3, rtol=0)
