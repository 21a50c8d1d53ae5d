"""The stage distil: any feature source as the student's teacher."""

import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from torch.nn import functional as F

from cpc_speech.api import Inputs, Student, load_config, load_model
from cpc_speech.model.objectives.distillation import Distillation
from cpc_speech.model.storage import read_model_file
from cpc_speech.training import teacher_cache
from cpc_speech.training.teachers import CachedTeacher
from tests.helpers import (
    QUICK,
    SMALL_STUDENT,
    SMALL_VOICE,
    curve,
    finished,
    launched,
    read,
    same,
    save_waveform_model,
    steps_by_stage,
    torchrun,
    weights,
    write_audio,
    write_corpus,
)

ONLY_DISTIL = ["distil", *QUICK, *SMALL_STUDENT, "stages=distil", "corpus=corpus", "data.cache_dir=cache"]


@pytest.fixture
def distil(cpc):
    return lambda *words, **options: cpc("train", *ONLY_DISTIL, *words, **options)


@pytest.fixture
def batches(monkeypatch):
    """Every batch that the objective is given, in training and in validation."""
    seen = []
    forward = Distillation.forward
    monkeypatch.setattr(
        Distillation, "forward", lambda self, batch: seen.append(batch) or forward(self, batch)
    )
    return seen


def cached_files():
    return {path: path.stat().st_mtime_ns for path in Path("cache/teachers").rglob("*.f16")}


def write_features(files, rate=50, dim=6, seed=0):
    Path("stored").mkdir(exist_ok=True)
    random = np.random.default_rng(seed)
    for file in files:
        frames = round(soundfile.info(file).duration * rate)
        np.save(f"stored/{file.stem}.npy", random.standard_normal((frames, dim), np.float32))
    return ["teacher=stored", f"frame_rate={rate}"]


def locate(window, recordings):
    """The recording and the sample at which a window starts."""
    for name, audio in recordings.items():
        if (at := audio.tobytes().find(window[:64].numpy().tobytes())) >= 0:
            return name, at // audio.itemsize
    raise AssertionError("the window is not of the corpus")


def assert_targets_are_the_teachers(batches, files, folders):
    """The cache only centres and rotates frames, so the cosines between a window's targets are theirs."""
    recordings = {file.stem: soundfile.read(file, dtype="float32")[0] for file in files}
    frames = {}
    for name in recordings:
        layers = [torch.from_numpy(np.load(f"{folder}/{name}.npy")) for folder in folders]
        normalised = [F.layer_norm(x, x.shape[1:]) for x in layers] if len(layers) > 1 else layers
        frames[name] = torch.cat(normalised, 1)[1::2]  # the middle of each 20 ms
    mean = torch.cat(list(frames.values())).mean(0)
    offsets = set()
    for batch in batches:
        for window, length, targets in zip(batch.audio, batch.lengths, batch.labels, strict=True):
            name, offset = locate(window, recordings)
            offsets.add(offset)
            first = round(offset / 320)
            expected = F.normalize(frames[name][first : first + length // 320] - mean, dim=1)
            found = targets[: len(expected)].float()
            torch.testing.assert_close(found @ found.T, expected @ expected.T, atol=5e-3, rtol=0)
    assert len(offsets) > 3
    return offsets


@pytest.mark.parametrize("kind", ["run", "mfcc", "folder"])
def test_each_windows_targets_are_the_teachers_frames_for_its_audio(distil, cpc, batches, three_parts, kind):
    files = write_corpus()
    teacher = {
        "run": [f"teacher={three_parts}", "layer=context"],
        "mfcc": ["teacher=mfcc"],
        "folder": write_features(files, rate=25),
    }[kind]
    distil(*teacher, "max_steps=3")
    source = [word.replace("teacher", "features" if kind == "folder" else "checkpoint") for word in teacher]
    cpc("extract", *source, "corpus=corpus", "out=frames")
    offsets = assert_targets_are_the_teachers(batches, files, ["frames"])
    assert not any(offset % 320 for offset in offsets)
    assert list(load_model("logs/1").networks) == ["student"]


def test_the_held_out_end_of_a_lone_recording_has_its_own_targets(distil, cpc, batches):
    files = [write_audio("corpus/long.wav", 4.0503)]  # whose end begins late within a position
    distil(*write_features(files), "max_steps=3")
    cpc("extract", "features=stored", "frame_rate=50", "corpus=corpus", "out=frames")
    assert max(assert_targets_are_the_teachers(batches, files, ["frames"])) > 3 * 16_000


@pytest.mark.parametrize("layers", [[1], [0, 2]])
def test_a_hugging_face_model_teaches_one_layer_or_several(distil, cpc, batches, layers):
    pytest.importorskip("transformers")
    save_waveform_model()
    files = write_corpus(speakers=1)
    distil("teacher=hf:model", f"layer={layers if len(layers) > 1 else layers[0]}", "max_steps=3")
    for layer in layers:
        cpc("extract", "checkpoint=hf:model", f"layer={layer}", "corpus=corpus", f"out=layer{layer}")
    assert_targets_are_the_teachers(batches, files, [f"layer{layer}" for layer in layers])
    assert load_model("logs/1").main.head.out_features == 16 * len(layers)


def test_the_loss_is_one_less_the_cosine_without_the_padding():
    config = load_config("distil", *SMALL_STUDENT)
    objective = Distillation(Student(config.student), config.distil, CachedTeacher(dim=5, hop=320)).eval()
    augmented = torch.randn(2, 3200)
    targets = 3 * torch.randn(2, 10, 5)
    batch = Inputs(torch.randn(2, 3200), torch.tensor([3200, 1280]), torch.zeros(2), augmented, targets)
    summed, count = objective(batch)["loss"]
    cosines = F.cosine_similarity(objective.model.predict(objective.model.hidden(augmented)), targets, dim=2)
    assert count == 14
    torch.testing.assert_close(summed, (1 - cosines[0]).sum() + (1 - cosines[1, :4]).sum())


def test_the_student_learns_its_teacher_and_a_voice_follows(cpc, demo):
    shares = ["shares.distil=3", "shares.voice=0.1", "log_every=1"]
    cpc(
        "train",
        "distil",
        *QUICK,
        *SMALL_STUDENT,
        *SMALL_VOICE,
        *shares,
        "teacher=mfcc",
        "max_steps=62",
        "learning_rate=0.01",
    )
    assert [len(steps) for steps in steps_by_stage(1).values()] == [60, 2]
    loss = curve(1, "loss.valid")
    assert read(1, "run")["result"] < 0.7 * loss[0]
    assert load_model("logs/1").layers == ("phones", "voice")


def test_axes_keeps_the_directions_in_which_the_teacher_varies_most(distil, batches):
    files = write_corpus()
    teacher = write_features(files)
    for path in Path("stored").iterdir():
        np.save(path, np.load(path) * np.float32([1, 1, 100, 1, 1, 1]))
    distil(*teacher, "distil.axes=1", "max_steps=1")
    recordings = {file.stem: soundfile.read(file, dtype="float32")[0] for file in files}
    name, offset = locate(batches[0].audio[0], recordings)
    loudest = np.load(f"stored/{name}.npy")[offset // 320 :][:16, 2]
    assert batches[0].labels.shape[1:] == (16, 1)
    assert abs(np.corrcoef(batches[0].labels[0, :, 0], np.sign(loudest))[0, 1]) > 0.85


def test_the_cache_carries_on_when_stopped_and_serves_other_seeds(distil, monkeypatch):
    write_corpus()
    words = ["teacher=mfcc", "max_steps=2"]
    atomic = teacher_cache.atomic

    def stop_at_the_sixth(*arguments, **options):
        if len(cached_files()) == 5:
            signal.raise_signal(signal.SIGTERM)
        return atomic(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(teacher_cache, "atomic", stop_at_the_sixth)
        distil(*words, status=143)
    first = cached_files()
    assert len(first) == 5 and not Path("logs/1").exists()
    assert "7 utterances" in distil(*words).out
    whole = cached_files()
    assert len(whole) == 12 and first.items() < whole.items()
    assert "Computing" not in distil(*words, "seed=2").out and cached_files() == whole

    next(iter(whole)).write_bytes(b"cut short")
    assert "Computing" in distil(*words).out
    distil(*words, "data.cache_dir=fresh")
    assert same(weights(1), weights(3)) and same(weights(1), weights(4))


def test_another_layer_or_changed_audio_gets_its_own_frames(distil, cpc, batches, three_parts):
    files = write_corpus()
    words = [f"teacher={three_parts}", "max_steps=3"]
    distil(*words, "layer=context")
    distil(*words, "layer=encoder")
    assert len(cached_files()) == 24
    for number, file in enumerate(files):
        write_audio(file, seed=1000 + number)
    batches.clear()
    distil(*words, "layer=encoder")
    cpc("extract", f"checkpoint={three_parts}", "layer=encoder", "corpus=corpus", "out=frames")
    assert_targets_are_the_teachers(batches, files, ["frames"])


def test_too_little_disk_is_said_before_any_frame_is_computed(refused, monkeypatch):
    write_corpus()
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "lower distil.axes" in refused("train", *ONLY_DISTIL, "teacher=mfcc")
    assert not [path for path in Path("cache/teachers").rglob("*") if path.is_file()]


def test_it_resumes_bit_for_bit_even_without_its_cache_but_not_with_another_teacher(
    distil, cpc, refused, stop_after
):
    files = write_corpus()
    words = [*write_features(files), *SMALL_VOICE, "stages=[distil, voice]", "max_steps=8", "optim.ema=0.9"]
    distil(*words)
    stop_after(3, signal.SIGTERM)
    distil(*words, status=143)
    shutil.rmtree("cache")
    cpc("train", "resume=2", "num_workers=1")
    assert same(weights(1), weights(3)) and same(weights(1, "best"), weights(3, "best"))

    assert "teacher has changed" in refused("train", "resume=2", "teacher=mfcc", "frame_rate=100")
    write_features(files, seed=1)
    assert "teacher has changed" in refused("train", "resume=2")


def test_a_distilled_model_goes_on_from_its_head(distil):
    write_corpus()
    distil("teacher=mfcc", "max_steps=4")
    distil("teacher=mfcc", "max_steps=1", "init_from=1")
    assert curve(2, "loss.valid")[0] == read(1, "run")["result"]


def test_a_trained_student_meets_another_teacher_with_a_head_that_fits(distil):
    files = write_corpus()
    distil("teacher=mfcc", "max_steps=4")
    Path("stored").mkdir()
    student = load_model("logs/1")
    for file in files:  # a teacher that a new head alone can match
        audio = soundfile.read(file, dtype="float32")[0]
        np.save(f"stored/{file.stem}.npy", student.features(audio, layer="student"))
    distil("teacher=stored", "distil.whitening=0", "max_steps=1", "init_from=1")
    distil("teacher=stored", "distil.whitening=0", "max_steps=1")
    assert curve(2, "loss.valid")[0] < 0.5 * curve(3, "loss.valid")[0]


@pytest.mark.parametrize("whitening", [0, 0.5, 1])
def test_whitening_divides_each_axis_by_a_power_of_its_deviation(whitening):
    config = load_config("distil", *SMALL_STUDENT, f"distil.whitening={whitening}")
    objective = Distillation(Student(config.student), config.distil, CachedTeacher(dim=3, hop=320)).eval()
    deviations = torch.tensor([0.9, 0.1, 0])
    frames = torch.randn(2, 10, 3).sign() * deviations
    frames[1, 4:] = 7  # padding
    batch = Inputs(torch.randn(2, 3200), torch.tensor([3200, 1280]), torch.zeros(2), labels=frames)
    objective.measure_deviations([batch])
    expected = frames.sign() * deviations ** (1 - whitening) * torch.tensor([1, 1, 0])
    predictions = objective.model.predict(objective.model.hidden(batch.audio))
    losses = 1 - F.cosine_similarity(predictions, expected, dim=2)
    torch.testing.assert_close(objective(batch)["loss"][0], losses[0].sum() + losses[1, :4].sum())


def test_a_run_measures_the_deviations_of_its_teachers_axes(distil):
    teacher = write_features(write_corpus())
    for path in Path("stored").iterdir():
        np.save(path, np.load(path) * np.float32([1, 1, 10, 1, 1, 1]))
    distil(*teacher, "max_steps=1")
    frames = torch.cat([torch.from_numpy(np.fromfile(path, "<f2")).view(-1, 6) for path in cached_files()])
    measured = read_model_file(Path("logs/1/best.safetensors")).objective_weights["deviations"]
    torch.testing.assert_close(measured, frames.float().std(0), rtol=0.15, atol=0)


def test_a_bad_audio_file_is_left_out(distil):
    files = write_corpus(suffix="flac")
    files[5].write_bytes(files[5].read_bytes()[:9000])
    assert files[5].name in distil("teacher=mfcc", "num_epochs=1").err
    assert len(cached_files()) == 11 and max(curve(1, "optim.skipped_steps").values()) == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "needs teacher"),
        (["teacher=7"], "no run 7"),
        (["teacher=gone"], "gone"),
        (["teacher=corpus"], "no .npy or .pt"),
        (["teacher=stored"], "frame_rate=100"),
        (["teacher=stored", "frame_rate=50", "layer=3"], "has no layers"),
        (["teacher=mfcc", "frame_rate=50"], "frame_rate describes a folder"),
        (["teacher=mfcc", "layer=3"], "layer"),
        (["teacher=pretrained", "layer=3"], "no layer '3'"),
        (["teacher=pretrained", "layer=[context, encoder]"], "several layers"),
        (["teacher=hf:stored", "layer=phones"], "layer"),
        (["teacher=mfcc", "augment.speed=0.1"], "augment.speed"),
        (["teacher=mfcc", "data.window=5000"], "multiple of 320"),
    ],
)
def test_bad_input_gets_one_line(refused, words, message):
    write_features(write_corpus(speakers=1))
    assert message in refused("train", *ONLY_DISTIL, *words)


def test_a_teacher_whose_frames_are_not_finite_is_refused(refused):
    teacher = write_features(write_corpus(speakers=1))
    np.save("stored/s0u2.npy", np.full((50, 6), np.nan, np.float32))
    assert "s0u2 are not finite" in refused("train", *ONLY_DISTIL, *teacher)


@pytest.mark.slow
def test_two_ranks_share_the_cache_and_equal_one_process_accumulating(distil):
    write_corpus()
    with launched("with", *ONLY_DISTIL, "teacher=mfcc", "max_steps=4", runner=torchrun()) as process:
        assert finished(process).count("Computing the frames of") == 1
    distil("teacher=mfcc", "max_steps=4", "optim.accumulate=2")
    torch.testing.assert_close(weights(1), weights(2), atol=1e-4, rtol=0)
