"""The default recipe: CPC, then a student of its clusters, and a voice."""

import signal

import numpy as np
import onnxruntime
import pytest
import soundfile
import torch
from scipy.fft import dct
from scipy.stats import multivariate_normal
from torch.nn import functional as F

from benchmarks import robustness
from cpc_speech.api import CPC, InputError, Inputs, Student, load_config, load_model, to_onnx
from cpc_speech.data.split import hold_out
from cpc_speech.main import main
from cpc_speech.model.features import pieces
from cpc_speech.model.layers import spectrum, supervector
from cpc_speech.model.layers.attention import attend
from cpc_speech.model.layers.blocks import Blocks
from cpc_speech.model.layers.masks import draw_time_mask, frame_masks
from cpc_speech.model.layers.whitening import Whitening
from cpc_speech.model.objectives import clusters
from cpc_speech.model.objectives.clusters import ClusterPrediction, sinkhorn_knopp
from cpc_speech.model.settings import PACKAGED_MODELS
from cpc_speech.model.storage import parse_model_file, read_model_file
from cpc_speech.training.teachers import CachedTeacher, PartTeacher
from cpc_speech.validation.speakers import speaker_pairs
from tests.helpers import (
    SPEECH,
    STUDENT,
    TINY,
    config_of,
    curve,
    needs_speech,
    part_of,
    read,
    same,
    table_of,
    write_audio,
    write_corpus,
)


@pytest.fixture(scope="module")
def refined(tmp_path_factory, demo):
    logs = tmp_path_factory.mktemp("refined")
    sizes = [
        "data.window=16000",
        "voice.components=16",
        "voice.supervector_dim=32",
        "validation.windows=64",
    ]
    main(["with", *TINY, *STUDENT, *sizes, "max_steps=230", "validate_every=20", f"log_dir={logs}"])
    return logs / "1"


def speech(demo):
    return table_of(demo / "voice03/take0/voice03-take0-1.flac").read(0)


def test_each_stage_learns_and_the_best_model_is_of_the_last(refined):
    stages, loss = curve(refined, "optim.stage"), curve(refined, "loss.valid")
    config, accuracy = read(refined, "config"), curve(refined, "speaker.accuracy")
    assert sorted(set(stages.values())) == list(range(1, config["clusters"]["rounds"] + 3))
    ends = {stage: step for step, stage in stages.items()}
    last_round, voice = ends[4], ends[5]
    chance = curve(refined, "loss.valid_chance")
    assert loss[20] < loss[0] and loss[last_round] < 0.9 * chance[last_round]
    assert read_model_file(refined).step == min((step for step in loss if step > last_round), key=loss.get)
    assert curve(refined, "speaker.accuracy_voice")[voice] > accuracy[0]


def test_cepstra_match_the_textbook():
    audio = np.random.default_rng(0).standard_normal(3200) * np.linspace(0.1, 1, 3200)
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(audio, 120), 400)[::160]
    power = np.abs(np.fft.rfft(frames * np.hanning(401)[:-1])) ** 2
    edges = 700 * (10 ** np.linspace(np.log10(1 + 40 / 700), np.log10(1 + 7800 / 700), 42) - 1)
    filters = np.array([np.interp(np.arange(201) * 40, edges[n : n + 3], [0, 1, 0]) for n in range(40)])
    mels = power @ filters.T / filters.sum(1)
    logs = np.log(mels + 5e-4 * mels.mean(0) + 2e-5 * mels.mean())
    expected = dct(logs - logs.mean(0), norm="ortho")[:, :13] * 0.15 * np.sqrt(np.arange(1, 14))
    power = spectrum.Spectrogram()(torch.tensor(audio).float()[None])
    found = spectrum.NormalisedCepstra(13)(power, frame_masks(power, "audible"))
    np.testing.assert_allclose(found[0], expected, atol=1e-3)


def test_a_warp_moves_a_tone_by_its_factor():
    edges = spectrum.mel_edges(40, 40, 7800)
    warped, plain = spectrum.mel_filters(edges, torch.tensor([[1.2], [1.0]]))
    assert warped[50].argmax() == plain[60].argmax() != plain[50].argmax() and warped.sum(0).allclose(
        torch.ones(40)
    )


def test_blocks_match_plain_dilated_convolutions():
    blocks, x = Blocks(8, 4), torch.randn(2, 30, 8)
    expected = x
    for block, dilation in zip(blocks.blocks, (1, 2, 4, 1), strict=True):
        kernel = block.taps.weight.view(8, 3, 8).mT
        hidden = F.conv1d(F.layer_norm(expected, [8]).mT, kernel, block.taps.bias, 1, dilation, dilation)
        expected = expected + block.output(hidden.mT.relu())
    torch.testing.assert_close(blocks(x, torch.ones(2, 30, 1)), expected)


def test_balancing_matches_sinkhorns_algorithm_on_the_real_rows():
    scores, real = torch.randn(50, 6) + torch.arange(6), (torch.arange(50) < 40).float()
    expected = scores[:40].softmax(1)
    for _ in range(2):
        expected = F.normalize(F.normalize(expected, 1, 0), 1, 1)
    torch.testing.assert_close(sinkhorn_knopp(scores, real, 2 * real), F.pad(2 * expected, (0, 0, 0, 10)))


def test_the_cluster_loss_matches_one_computed_position_by_position(monkeypatch):
    config = config_of(*STUDENT, "clusters.temperature=0.3", "clusters.unmasked_weight=0.2")
    teacher = CPC(config.model)
    objective = ClusterPrediction(Student(config.student), config.clusters, PartTeacher(teacher)).eval()
    student = objective.model
    audio = torch.randn(2, 5120) * torch.rand(2, 32).repeat_interleave(160, 1)
    audio[1, 2440:] = 0  # no window of the last 8 positions reaches back this far
    batch = Inputs(audio, torch.tensor([5120, 2440]), torch.zeros(2), augmented=audio * torch.rand(2, 5120))
    objective.fit_clusters([batch])
    time_mask = torch.rand(2, 16, 1) < 0.4
    monkeypatch.setattr(clusters, "draw_time_mask", lambda *_: time_mask)

    places = [(0, at) for at in range(16)] + [(1, at) for at in range(8)]
    frames = teacher.hidden(audio)
    real = [frames[0], frames[1, :8]]
    mean = [each.mean(0) for each in real]
    variance = [each.var(0, correction=0) for each in real]
    standardised = [(frames[row, at] - mean[row]) / (variance[row] + 1e-5).sqrt() for row, at in places]
    targets = (F.normalize(torch.stack(standardised), dim=1) @ objective.centroids.T / 0.3).softmax(1)
    for _ in range(2):
        targets = F.normalize(F.normalize(targets, 1, 0), 1, 1)
    logits = student.predict(student.hidden(batch.augmented, time_mask=time_mask))
    losses = torch.stack(
        [F.cross_entropy(logits[place], target) for place, target in zip(places, targets, strict=True)]
    )
    shares = torch.tensor([1 if time_mask[place] else 0.2 for place in places])
    is_correct = torch.stack([logits[place].argmax() for place in places]) == targets.argmax(1)
    totals = objective(batch)
    torch.testing.assert_close(totals["loss"], torch.stack([losses @ shares, shares.sum()]))
    torch.testing.assert_close(totals["accuracy"], torch.stack([shares[is_correct].sum(), shares.sum()]))
    assert is_correct.any()


def test_the_centroids_are_fitted_to_the_teachers_frames():
    """Two clouds, whose centres no single frame is near."""
    config = config_of(*STUDENT, "clusters.count=2")
    objective = ClusterPrediction(Student(config.student), config.clusters, CachedTeacher(dim=16, hop=320))
    centre = torch.ones(16)
    frames = torch.randn(20, 50, 16) + centre * torch.randn(20, 50, 1).sign()
    objective.fit_clusters(
        [Inputs(torch.randn(20, 16_000), torch.full((20,), 16_000), torch.zeros(20), labels=frames)]
    )
    cosines = F.cosine_similarity(objective.centroids, centre[None])
    assert sorted(cosines.tolist()) == pytest.approx([-1, 1], abs=0.02)


def test_the_student_does_not_hear_what_the_time_mask_hides():
    student = Student(config_of(*STUDENT).student).eval()
    heard = []
    student.input.register_forward_pre_hook(lambda _, inputs: heard.append(inputs[0]))
    time_mask = draw_time_mask(50, 100, 0.4, torch.device("cpu"))
    student.hidden(torch.randn(50, 32_000), time_mask=time_mask)
    assert torch.equal(~heard[0].any(2), time_mask[..., 0].repeat_interleave(2, 1))
    assert time_mask.float().mean() == pytest.approx(0.4, abs=0.04)


def test_a_teacher_of_another_stride_gives_the_frame_at_each_positions_centre():
    batch = Inputs(torch.zeros(1, 1280), torch.tensor([1280]), torch.zeros(1))
    for hop, expected in [(160, [1, 3, 5, 7]), (640, [0, 0, 1, 1])]:
        labelled = batch._replace(labels=torch.arange(1280 // hop)[None])
        assert CachedTeacher(1, hop).targets(labelled, None, 320).tolist() == [expected]


def test_the_voice_layer_matches_a_supervector_computed_frame_by_frame(refined, demo):
    model, audio = load_model(refined), torch.from_numpy(speech(demo)[:19200])[None]
    network = model.networks["voice"]
    voice = network.supervector
    x, is_speech = (each[0].double().numpy() for each in voice.speech(*network.listen(audio)))
    x, means, variances, shares = (
        x[is_speech[:, 0] > 0],
        *(b.double().numpy() for b in (voice.means, voice.variances, voice.weights)),
    )
    densities = np.array(
        [w * multivariate_normal(m, v).pdf(x) for w, m, v in zip(shares, means, variances, strict=True)]
    )
    posteriors = densities / densities.sum(0)
    adapted = (posteriors @ x + supervector.RELEVANCE * means) / (
        posteriors.sum(1, keepdims=True) + supervector.RELEVANCE
    )
    vector = ((adapted - means) * np.sqrt(shares / variances)).ravel()
    expected = (vector / np.linalg.norm(vector) - voice.centre.numpy()) @ voice.axes.numpy()
    np.testing.assert_allclose(network.frames(audio, "voice.supervector")[0, 7], expected, atol=1e-3)


@pytest.mark.parametrize("layer", ["phones", "voice", "context"])
def test_gain_does_not_matter_and_onnx_agrees(refined, demo, layer):
    model, audio = load_model(refined), speech(demo)
    session = onnxruntime.InferenceSession(to_onnx(model, layer))
    for samples in (len(audio), 4801):
        expected = model.features(audio[:samples], layer=layer)
        assert expected.shape == (samples // 160, model.dim(layer))
        np.testing.assert_allclose(model.features(audio[:samples] / 30, layer=layer), expected, atol=1e-3)
        exported = session.run(None, {"audio": np.stack([audio[:samples]] * 3)})[0]
        np.testing.assert_allclose(exported[2], expected, atol=2e-3)
    for samples in (0, 159, 160, 481):
        assert len(model.features(np.zeros(samples), layer=layer)) == samples // 160


def test_padding_changes_no_hidden_state(refined, demo):
    model, audio = load_model(refined).main, torch.from_numpy(speech(demo)[:9600])
    batch = torch.stack([F.pad(audio, (0, 6400)), torch.randn(16000)])
    torch.testing.assert_close(
        model.hidden(batch)[0, :30], model.hidden(F.pad(audio, (0, 640))[None])[0, :30], atol=1e-4, rtol=0
    )


def test_extract_equals_the_python_call_in_pieces_too(cpc, refined, monkeypatch):
    monkeypatch.setattr(pieces, "LONGEST_PIECE", 24_000)
    files = [
        write_audio(f"corpus/{n}.flac", seconds, seed=n) for n, seconds in enumerate([0.005, 1.01, 4.21])
    ]
    for command, out in (("extract", "frames"), ("embed", "voices")):
        cpc(command, f"checkpoint={refined}", "corpus=corpus", f"out={out}")
    model = load_model(refined)
    for file in files:
        np.testing.assert_allclose(
            np.load(f"frames/{file.stem}.npy"), model.features(file, layer="phones"), atol=1e-4
        )
        np.testing.assert_allclose(np.load(f"voices/{file.stem}.npy"), model.embed(file), atol=1e-4)
    with pytest.raises(InputError, match="`streaming`"):
        model.stream()
    assert (
        "model voice"
        in cpc("probe", f"checkpoint={refined}", "probe.max_frames=1000", "probe.baselines=false").out
    )


def test_a_run_stopped_before_its_student_gives_no_untrained_features(train, cpc, refused, stop_after):
    stop_after(2, signal.SIGTERM)
    train(*STUDENT, "max_steps=50", status=143)
    write_corpus()
    assert "[frames, 16]" in cpc("extract", "checkpoint=1", "corpus=corpus", "out=out").out
    assert "and not 'phones'" in refused(
        "extract", "checkpoint=1", "corpus=corpus", "out=other", "layer=phones"
    )


def test_it_trains_without_speakers_and_on_from_a_student(train, cpc, refined):
    for number in range(6):
        write_audio(f"corpus/{number}.wav", 0.2 + number / 4, seed=number)
    train(*STUDENT, "corpus=corpus", "max_steps=6", "precision=fp16")
    assert "speaker.accuracy" not in read(1, "metrics") and "phones" in load_model("logs/1").layers
    out = cpc("train", f"init_from={refined}", "corpus=corpus", "max_steps=3", "validation.figures=false").out
    before, after = (part_of(run, "cpc") for run in (refined, 2))
    assert same(before, after) and "Stage 1 of 4, student 1" in out


@pytest.mark.parametrize(
    "word",
    [
        *(f"clusters.{word}" for word in ("temperature=0.2", "mask=0", "unmasked_weight=0.9", "count=9")),
        *(
            f"student.{word}"
            for word in ("vtlp=0", "equalisation=0", "telephone=1", "normalise_over=audible")
        ),
        *(f"student.{word}" for word in ("layers=3", "width=8", "stride=4", "attention=false", "cepstra=13")),
        *(f"student.{word}" for word in ("detail_cepstra=5", "detail_gain=1", "hidden_gain=0")),
        "student.posterior_temperature=1",
    ],
)
def test_each_setting_has_an_effect(word):
    def outcome(*words):
        torch.manual_seed(0)
        config, audio = (
            config_of(*STUDENT, *words),
            torch.randn(2, 5120) * torch.rand(2, 32).repeat_interleave(160, 1),
        )
        batch = Inputs(audio, torch.full((2,), 5120), torch.zeros(2))
        objective = ClusterPrediction(
            Student(config.student), config.clusters, PartTeacher(CPC(config.model))
        )
        objective.fit_clusters([batch])
        loss = objective(batch)["loss"]
        return loss[0].item(), objective.model(audio).abs().sum().item()

    assert outcome() == outcome() != outcome(word)


def test_without_a_hidden_gain_phones_leave_out_the_hidden_state():
    audio = torch.randn(1, 5120)

    def phones(*words):
        torch.manual_seed(0)
        student = Student(config_of(*STUDENT, *words).student).eval()
        student.add_head("teacher", 7)
        assert student(audio).shape[2] == student.dim()
        return student(audio)

    whole = phones()
    expected = torch.cat([whole[..., :7], whole[..., -13:]], 2)
    torch.testing.assert_close(phones("student.hidden_gain=None"), expected)


@pytest.mark.parametrize("power", [0.5, 1])
def test_whitening_divides_each_principal_axis_by_a_power_of_its_deviation(power):
    rotation = torch.linalg.qr(torch.randn(3, 3))[0]
    deviations = torch.tensor([2, 1, 0.1])
    on_axes = torch.cartesian_prod(*[torch.tensor([-1.0, 1])] * 3) * deviations
    whitening = Whitening(3, power)
    whitening.fit(on_axes @ rotation + 5)
    expected = on_axes / deviations**power @ rotation
    torch.testing.assert_close(whitening(on_axes @ rotation + 5), expected, atol=1e-4, rtol=0)


def test_a_run_whitens_the_hidden_state_in_phones_and_trains_the_same(train, demo):
    def spread(run):
        """Of the hidden state in `phones`: the share of its variance that is on its first axis."""
        model = load_model(f"logs/{run}")
        table, width = table_of(demo), model.main.settings.width
        frames = np.concatenate([model.features(table.read(row)) for row in range(0, len(table), 4)])
        variances = np.linalg.eigvalsh(np.cov(frames[:, -13 - width : -13].T))
        return variances[-1] / variances.sum()

    for whitening in (0, 0.3, 1):
        train(*STUDENT, f"student.hidden_whitening={whitening}", "max_steps=5")
    assert spread(3) < 0.8 * spread(2) and spread(3) < 0.8 * spread(1)
    plain, whitened = (load_model(f"logs/{run}").main for run in (1, 3))
    assert same(plain.body.state_dict(), whitened.body.state_dict())


def test_attention_weighs_each_key_by_its_mask():
    query, key, value = torch.randn(3, 1, 4, 6)
    mask = torch.tensor([1, 0.25, 0, 1e-3])
    weights = (query[0] @ key[0].T / 6**0.5).exp() * mask
    found = attend(query, key, value, torch.zeros(1, 4, 4), mask[None, :, None])
    torch.testing.assert_close(found[0], weights / weights.sum(1, keepdim=True) @ value[0])


def test_the_large_recipe_builds():
    config = load_config("large")
    objective = ClusterPrediction(Student(config.student), config.clusters, PartTeacher(CPC(config.model)))
    assert objective.model.features(np.ones(800), layer="phones").shape == (5, 1037)


def test_speakers_are_tested_on_other_recordings(demo):
    pairs = speaker_pairs(*hold_out(table_of(demo)), limit=5)
    assert len(pairs) == 5 and not any(set(enrol.recording) & set(test.recording) for enrol, test in pairs)


@pytest.mark.parametrize("name", PACKAGED_MODELS)
def test_a_model_in_the_package_is_small_and_works_with_no_run(cpc, name):
    write_corpus(speakers=1)
    for command in ("extract", "embed", "units"):
        cpc(command, f"checkpoint={name}", "corpus=corpus", f"out={command}")
    assert read_model_file(name).path.stat().st_size < 12e6
    assert np.load("extract/s0u0.npy").shape[1] <= 512


@needs_speech
@pytest.mark.parametrize("name", PACKAGED_MODELS)
def test_a_model_in_the_package_keeps_its_units_beside_a_long_pause(name):
    files = sorted((SPEECH / "dev-clean").glob("*/*/*-0000.*"))[:48]
    clips = {file.stem: soundfile.read(file, dtype="float32")[0] for file in files}
    assert min(robustness.units_kept(load_model(name), clips).values()) > 0.95


def test_half_precision_halves_a_file_and_keeps_its_features():
    file = read_model_file("pretrained")
    whole, half = file.serialise(), file.serialise(half=True)
    audio = write_audio("a.wav")
    assert len(half) < 0.55 * len(whole)
    np.testing.assert_allclose(
        parse_model_file(half).model.features(audio), file.model.features(audio), atol=5e-3
    )


@pytest.mark.slow
@needs_speech
def test_the_models_in_the_package_beat_standardised_mfcc_on_speakers_they_never_saw(cpc):
    words = [
        f"corpus={SPEECH / 'dev-clean'}",
        f"phones={SPEECH / 'phones.ctm'}",
        "abx.max_group=2",
        "abx.max_x_speakers=1",
    ]
    cpc("abx", "checkpoint=[distilled, pretrained, standardised_mfcc]", *words)
    distilled, ours, mfcc = read(1, "abx")["errors"].values()
    assert distilled["within"] < 0.8 * ours["within"] and distilled["across"] < 0.8 * ours["across"]
    assert ours["within"] < mfcc["within"] and ours["across"] < 0.7 * mfcc["across"]
