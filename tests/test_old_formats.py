"""Runs that earlier releases wrote: they list, give the same features, and resume.

Release 0.2.0 wrote each `in-*` run on `write_corpus()`, and stopped it within one phase. `outputs.npz` is
what that release made of the first file, and `next.safetensors` is its model one step after resuming.
"""

import json
import shutil
import signal

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from cpc_speech.api import load_finetuned, load_model
from cpc_speech.model.storage import read_model_file
from tests.helpers import ROOT, curve, saved_steps, write_corpus, write_transcripts

FIXTURES = ROOT / "tests" / "fixtures"
STOPPED = ["in-cpc", "in-round-1", "in-round-3", "in-finetuning"]


def words_to_resume(name):
    """Also lays the run and its corpus out."""
    shutil.copytree(FIXTURES / name / "run", "logs/1")
    write_transcripts(write_corpus())
    if name.endswith("finetuning"):
        return ["finetune", "resume=1", "corpus=texts.csv"]
    return ["train", "resume=1", "corpus=corpus", *(["max_steps=6"] if name == "format-1" else [])]


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("in-cpc", {"context", "encoder"}),
        ("in-round-1", {"phones", "voice", "context", "encoder"}),
        ("in-round-3", {"phones", "voice", "context", "encoder"}),
        ("in-finetuning", {"phones", "voice", "context", "encoder"}),
    ],
)
def test_a_model_file_of_format_2_has_its_trained_layers_with_the_same_features(name, layers):
    folder = FIXTURES / "format-2" / name
    model = load_model(folder / "run/last.safetensors")
    expected = np.load(folder / "outputs.npz")
    file = write_corpus()[0]
    assert set(model.layers) == layers
    for layer in layers:
        np.testing.assert_allclose(
            model.features(file, layer=layer)[::10], expected[layer], atol=1e-5, rtol=0
        )
    if name == "in-finetuning":
        assert load_finetuned(folder / "run").predict(file) == expected["transcript"]


@pytest.mark.parametrize("name", ["format-1", *(f"format-2/{name}" for name in STOPPED)])
def test_the_step_after_resuming_is_the_one_that_the_old_release_took(cpc, stop_after, name):
    """The step depends on AdamW's moments, Muon's momenta, the teacher and the clusters."""
    words = words_to_resume(name)
    (step,) = saved_steps(1)
    before = load_model("logs/1").state_dict()
    stop_after(step + 1, signal.SIGTERM)
    cpc(*words, status=143)
    found = load_model("logs/2/last.safetensors").state_dict()
    expected = load_model(FIXTURES / name / "next.safetensors").state_dict()
    stale = {"parts.student.head.weight", "parts.student.head.bias"} if "finetuning" in name else set()
    assert found.keys() == expected.keys() - stale
    change = sum((expected[key] - before[key]).square().sum() for key in found) ** 0.5
    error = sum((expected[key] - found[key]).square().sum() for key in found) ** 0.5
    assert error < 0.01 * change


@pytest.mark.parametrize("name", STOPPED)
def test_a_run_of_format_2_resumes_to_its_end_and_is_listed(cpc, name):
    cpc(*words_to_resume(f"format-2/{name}"))
    assert saved_steps(2)[-1] == 60
    assert set(load_model("logs/2").networks) == {"cpc", "student", "voice"}
    old, new = json.loads(cpc("runs", "runs.format=json").out)
    assert (old["status"], new["status"]) == ("INTERRUPTED", "COMPLETED")


def test_format_2_files_still_open(cpc):
    shutil.copytree(FIXTURES / "format-2/run", "logs/1")
    write_corpus()
    layers = ("phones", "voice", "context", "encoder")
    model, expected = load_model("logs/1"), np.load(FIXTURES / "format-2/features.npy")
    found = np.concatenate([model.features("corpus/s0/s0u0.wav", layer=layer) for layer in layers], 1)
    np.testing.assert_allclose(found[::25], expected, atol=1e-3)
    assert "step-4.pt" in cpc("train", "resume=1", "corpus=corpus", "max_steps=6").out


def test_format_1_files_still_open(cpc):
    shutil.copytree(FIXTURES / "format-1/run", "logs/1")
    write_corpus()
    features = load_model("logs/1/best.safetensors").features("corpus/s0/s0u0.wav")
    np.testing.assert_allclose(features[::10], np.load(FIXTURES / "format-1/features.npy"), atol=1e-5)
    assert read_model_file("logs/1").digest.startswith(
        "3e02f7fc14288801"
    )  # so its feature folders stay its own
    assert "step-4.pt" in cpc("train", "resume=1", "corpus=corpus", "max_steps=6").out
    assert list(curve(2, "loss.valid")) == [0, 4, 6] and "COMPLETED" in cpc("runs").out


def test_files_of_a_newer_format_are_refused(refused):
    shutil.copytree(FIXTURES / "format-1/run", "logs/1")
    torch.save({"format_version": 99}, "logs/1/checkpoints/step-9.pt")
    save_file({}, "new.safetensors", {"format": "cpc-speech", "format_version": "99"})
    assert "format version 99" in refused("train", "resume=1")
    assert "format version 99" in refused("probe", "checkpoint=new.safetensors")


def test_format_3_files_open_and_resume(cpc):
    """The run was stopped in its last stage, so that its files hold all three parts."""
    shutil.copytree(FIXTURES / "format-3/run", "logs/1")
    file = write_corpus()[0]
    model = load_model("logs/1/last.safetensors")
    expected = np.load(FIXTURES / "format-3/outputs.npz")
    assert set(expected) == set(model.layers) == {"phones", "voice", "context", "encoder"}
    for layer in model.layers:
        np.testing.assert_allclose(
            model.features(file, layer=layer)[::10], expected[layer], atol=1e-5, rtol=0
        )
    cpc("train", "resume=1", "corpus=corpus")
    assert saved_steps(2)[-1] == 20
