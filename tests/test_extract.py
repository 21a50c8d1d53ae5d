import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import save_file
from sklearn.metrics import homogeneity_score

from cpc_speech.model import load_model
from cpc_speech.model.features import pieces
from cpc_speech.validation.sources import network
from cpc_speech.validation.units import phone_agreement
from tests.helpers import write_audio, write_corpus


@pytest.mark.parametrize("layer", ["context", "encoder", "voice"])
def test_extract_equals_the_python_call(cpc, trained, monkeypatch, layer):
    for module in (network, pieces):
        monkeypatch.setattr(module, "LONGEST_PIECE", 24_000)  # the longer files are streamed
    files = [
        write_audio(f"corpus/{n}.flac", s, 22050, seed=n)
        for n, s in enumerate([0.005, 0.3, 1.01, 1.4, 3, 4.2])
    ]
    cpc("extract", f"checkpoint={trained}", "corpus=corpus", "out=out", f"layer={layer}")
    model = load_model(trained)
    for file in files:
        saved = np.load(f"out/{file.stem}.npy")
        assert saved.dtype == np.float32
        np.testing.assert_allclose(saved, model.features(file, layer=layer), atol=1e-4)


def test_a_rerun_skips_finished_files_and_mixes_no_models(cpc, train, refused, three_parts):
    files = write_corpus(suffix="flac")
    files[5].write_bytes(files[5].read_bytes()[:9000])
    words = [f"checkpoint={three_parts}", "corpus=corpus", "out=out"]
    out, err = cpc("extract", *words)
    assert "Wrote 11 files" in out and files[5].name in err and not Path(f"out/{files[5].stem}.npy").exists()
    Path("out/s0u0.npy").unlink()
    Path("out/s0u1.npy").write_bytes(b"cut")
    assert "Wrote 2 files" in cpc("extract", *words).out
    train("max_steps=1")
    for other in ("checkpoint=1", "layer=encoder"):
        assert "another model, layer or kind" in refused("extract", *words, other)


@pytest.mark.parametrize("command", ["extract", "probe", "abx", "units", "export"])
def test_bad_checkpoints_get_a_clear_message(refused, three_parts, command):
    Path("cut.safetensors").write_bytes((three_parts / "best.safetensors").read_bytes()[:-500])
    save_file({"weight": torch.ones(1)}, "foreign.safetensors")
    torch.save({}, "pickled.pt")
    messages = {
        "None": "set checkpoint",
        "3": "no run 3",
        "gone.safetensors": "does not exist",
        "cut.safetensors": "truncated",
        "foreign.safetensors": "not written by cpc-speech",
        "pickled.pt": "not a model file",
    }
    for checkpoint, message in messages.items():
        assert message in refused(command, f"checkpoint={checkpoint}", "out=out.onnx")


def test_export_works_from_a_lone_model_file(cpc, refused, three_parts):
    shutil.copy(three_parts / "best.safetensors", "m.safetensors")
    cpc("export", "checkpoint=m.safetensors", "out=new/m.onnx", "layer=encoder")
    audio = np.random.default_rng(0).standard_normal((1, 5000), np.float32)
    (exported,) = onnxruntime.InferenceSession("new/m.onnx").run(["features"], {"audio": audio})
    np.testing.assert_allclose(
        exported[0], load_model(three_parts).features(audio[0], layer="encoder"), atol=1e-3
    )
    assert ".onnx" in refused("export", "checkpoint=m.safetensors", "out=m.safetensors")


@pytest.mark.parametrize("standardise", [False, True])
def test_units_are_the_nearest_centroids_and_follow_phones(cpc, trained, demo, standardise):
    words = ["units.clusters=20", "units.max_frames=5000", f"units.standardise={standardise}"]
    cpc("units", f"checkpoint={trained}", "out=out", *words)
    lines = dict(line.split("\t") for line in Path("out/units.txt").read_text().splitlines())
    frames = load_model(trained).features(demo / "voice03/take0/voice03-take0-1.flac")
    frames = (frames - frames.mean(0)) / (frames.std(0) + 1e-5) if standardise else frames
    nearest = np.linalg.norm(frames[:, None] - np.load("out/centroids.npy"), axis=2).argmin(1)
    assert len(lines) == 144 and (np.array(lines["voice03-take0-1"].split(), int) == nearest).mean() > 0.99
    assert json.loads(Path("out/units.json").read_text())["phone_purity"] > 0.25


def test_phone_agreement_matches_scikit_learn():
    random = np.random.default_rng(0)
    phones = random.integers(4, size=500)
    units = (phones + random.integers(2, size=500)) % 6
    scores = phone_agreement(np.histogram2d(units, phones, [range(7), range(5)])[0])
    assert scores["phone_normalised_mutual_information"] == pytest.approx(homogeneity_score(phones, units))
    assert scores["phone_purity"] == sum(np.bincount(phones[units == u]).max() for u in set(units)) / 500
