"""Situations that could give a wrong result without a word, or a traceback."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cpc_speech.model import load_model
from cpc_speech.model.errors import InputError
from cpc_speech.model.storage import read_model_file
from cpc_speech.validation.sources.base import sampled_frames
from cpc_speech.validation.sources.network import NetworkSource
from tests.helpers import (
    ROOT,
    TINY,
    curve,
    finished,
    launched,
    read,
    same,
    saved_steps,
    table_of,
    wait_for,
    weights,
    write_audio,
    write_corpus,
)

OLD_RUN = ROOT / "tests/fixtures/format-1/run"


def altered(source, path, change=lambda tensors: None, **metadata):
    with safe_open(source, "pt") as file:
        metadata = file.metadata() | metadata
    change(tensors := load_file(source))
    save_file(tensors, path, metadata)
    return path


def test_a_run_stopped_before_its_second_validation_gives_its_trained_weights(
    train, cpc, refused, stop_after
):
    stop_after(5, signal.SIGHUP)
    train("max_steps=9", status=128 + signal.SIGHUP)
    assert saved_steps(1) == [5] and read(1, "run")["status"] == "INTERRUPTED"
    write_corpus()
    assert "using its last one" in cpc("extract", "checkpoint=1", "corpus=corpus", "out=out").err
    assert json.loads(Path("out/features.json").read_text())["step"] == 5
    altered(OLD_RUN / "best.safetensors", "logs/1/best.safetensors", step="0")  # as format 1 left them
    assert read_model_file("logs/1").step == 5
    Path("logs/1/last.safetensors").unlink()
    assert "no trained model" in refused("extract", "checkpoint=1", "out=out")


def test_a_hangup_that_nohup_ignores_stays_ignored(train, stop_after):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    stop_after(2, signal.SIGHUP)
    try:
        train("max_steps=3")
    finally:
        signal.signal(signal.SIGHUP, before)
    assert saved_steps(1) == [3]


def test_extract_keeps_no_features_of_other_audio(cpc, refused, three_parts):
    words, model = [f"checkpoint={three_parts}", "out=out"], load_model(three_parts)
    files = write_corpus("first")
    cpc("extract", *words, "corpus=first")
    write_audio("second/s0u0.wav", seed=50)
    assert "other audio with the same id" in refused("extract", *words, "corpus=second")
    write_audio(files[0], seed=51)
    assert "Wrote 1 files" in cpc("extract", *words, "corpus=first").out
    np.testing.assert_allclose(np.load("out/s0u0.npy"), model.features(files[0]), atol=1e-4)


@pytest.mark.parametrize("command", ["extract", "units"])
def test_two_commands_cannot_write_one_folder_at_once(cpc, three_parts, monkeypatch, command):
    write_corpus()
    words, map_features, outputs = ["corpus=corpus", "out=out"], NetworkSource.map, []

    def with_a_rival(*arguments):
        with launched(command, "with", f"checkpoint={OLD_RUN}", *words) as rival:
            outputs.append(finished(rival, 1))
        return map_features(*arguments)

    monkeypatch.setattr(NetworkSource, "map", with_a_rival)
    cpc("extract", f"checkpoint={three_parts}", *words)
    assert "another command is writing to" in outputs[0]


def test_damaged_weights_give_no_features(refused, trained):
    def fill(name, value):
        return lambda tensors: tensors[name].fill_(value)

    old, new = OLD_RUN / "best.safetensors", trained / "best.safetensors"
    huge = json.dumps({"width": 8192, "context_dim": 8192, "context_layers": 64})
    cases = {
        "NaN": altered(old, "nan.safetensors", fill("model.frontend.mean", np.nan)),
        "not finite": altered(old, "zero.safetensors", fill("model.frontend.deviation", 0)),
        "checksum": altered(new, "flipped.safetensors", fill("parts.cpc.frontend.mean", 1)),
        "do not match its settings": altered(old, "wide.safetensors", model=json.dumps({"width": 4096})),
        "the limit is": altered(old, "huge.safetensors", model=huge),
    }
    write_corpus()
    for message, path in cases.items():
        assert message in refused("extract", f"checkpoint={path}", "corpus=corpus", "out=out")
    assert not list(Path("out").glob("*.npy"))


def test_a_misspelt_layer_is_refused_and_streams_take_channels_first(trained):
    model, audio = load_model(trained), np.random.default_rng(0).uniform(-1, 1, 8000)
    with pytest.raises(InputError, match="'contxt'"):
        model(torch.zeros(1, 800), layer="contxt")
    stream = model.stream()
    frames = [stream.push(chunk[None]) for chunk in np.split(audio, [1600, 1602, 5000])]
    np.testing.assert_allclose(np.concatenate([*frames, stream.finish()]), model.features(audio), atol=1e-4)


@pytest.mark.parametrize(
    ("command", "word"),
    [("extract", "batch_size=32"), ("train", "layer=encoder"), ("probe", "paper"), ("runs", "corpus=a")],
)
def test_settings_of_other_commands_are_refused(refused, command, word):
    assert f"{command} does not use {word.partition('=')[0]}" in refused(command, word)


def test_a_file_may_serve_several_commands(cpc, trained):
    Path("all.yaml").write_text(f"log_dir: {trained.parent}\nmax_steps: 5\n")
    assert "runs does not use these settings of all.yaml: max_steps" in cpc("runs", "all.yaml").err


def test_a_resumed_run_has_all_its_curves_and_its_config_starts_afresh(train, cpc, stop_after):
    stop_after(5, signal.SIGTERM)
    train("max_steps=8", "log_every=2", status=143)
    cpc("train", "resume=1")
    events = EventAccumulator("logs/2/tensorboard").Reload()
    assert [event.step for event in events.Scalars("Loss/train")] == list(curve(2, "loss.train"))
    assert [event.step for event in events.Scalars("Loss/train_step")] == list(range(1, 9))
    assert [event.step for event in events.Scalars("Loss/valid")] == [0, 8]
    shutil.copy("logs/2/config.json", "again.json")
    assert "Resuming" not in cpc("train", "again.json").out
    assert "parent" not in read(3, "run")["meta"] and same(weights(2), weights(3))


def test_of_two_launches_of_one_job_only_one_trains():
    words = ["with", *TINY, "job=a", "max_minutes=2"]
    with launched(*words) as first, launched(*words) as second:
        wait_for(lambda: first.poll() or second.poll())
        assert "still running" in finished(first if first.poll() else second, 1)
        wait_for(Path("logs/1/run.json").exists)
    assert not Path("logs/2").exists()


@pytest.mark.parametrize("limit", [500, 1000, 2500])
def test_probes_see_every_frame_of_a_stride_alike(limit):
    (frames,) = sampled_frames(table_of(write_audio("a.wav", 100)), limit)
    assert len(set(frames)) == limit
    for stride in (2, 4, 5):
        assert np.bincount(frames % stride) / limit == pytest.approx(1 / stride, abs=0.06)


def test_odd_records_of_one_run_do_not_block_the_others(train, cpc, stop_after):
    stop_after(2, signal.SIGTERM)
    train("max_steps=3", "job=a", status=143)
    odd = ["", "[]", "null", "{}", '{"meta": 1, "results": 2, "job": []}', "[" * 100_000]
    for number, (name, text) in enumerate([(n, t) for n in ("run", "config", "info") for t in odd], 2):
        shutil.copytree(OLD_RUN, f"logs/{number}")
        Path(f"logs/{number}/{name}.json").write_text(text)
    assert "INTERRUPTED" in cpc("runs").out
    assert "logs/1/checkpoints/step-2.pt" in train("max_steps=3", "job=a").out
    Path("logs/1/run.json").write_text("{}")
    assert "step-3.pt" in cpc("train", "resume=20", "max_steps=4").out


@pytest.mark.skipif(not os.path.isdir("/sys/kernel"), reason="needs a folder that not even root can write")
@pytest.mark.parametrize(("command", "key"), [("train", "log_dir"), ("probe", "out"), ("extract", "out")])
def test_a_read_only_folder_is_refused(refused, trained, command, key):
    words = [] if command == "train" else [f"checkpoint={trained}"]
    assert f"{key} /sys/results cannot be written" in refused(command, *words, f"{key}=/sys/results")


LAUGHS = "a0: &a0 {x: y}\n" + "".join(f"a{n}: &a{n} {{l: *a{n - 1}, r: *a{n - 1}}}\n" for n in range(1, 40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("corpus: " + "[" * 50_000, "nested more than 8 deep"),
        (LAUGHS, "more than 10 aliases"),
        ("#" * 1_000_001, "too large"),
        ("model: {width: 8192, context_dim: 8192, context_layers: 64}", "the limit is 500,000,000"),
        ("model: {context: transformer, span: 4096, context_layers: 8}", "the limit is 500,000,000"),
        ("optim: {accumulate: 1000000}", "over 4 hours"),
    ],
    ids=["deep", "aliases", "long", "wide", "span", "accumulate"],
)
def test_absurd_settings_are_refused(refused, text, message):
    Path("a.yaml").write_text(text)
    assert message in refused("train", "a.yaml")


@pytest.mark.parametrize("command", ["extract", "embed", "units", "probe", "abx"])
def test_a_bad_checkpoint_is_refused_before_the_corpus_is_read(refused, command):
    assert "absent.safetensors" in refused(
        command, "checkpoint=absent.safetensors", "corpus=nowhere", "out=out"
    )
