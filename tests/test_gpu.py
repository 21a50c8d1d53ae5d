"""What only a CUDA device can show. Without one, these skip."""

import numpy as np
import pytest
import torch

from cpc_speech.configs.training import OptimSettings
from cpc_speech.data.batches.augment import Augmenter
from cpc_speech.model import load_model
from cpc_speech.model.networks.cpc import CPC
from cpc_speech.model.networks.student import Student
from cpc_speech.model.networks.voice import Voice
from cpc_speech.model.objectives.base import Inputs
from cpc_speech.model.objectives.clusters import ClusterPrediction
from cpc_speech.model.objectives.infonce import Contrastive
from cpc_speech.model.objectives.speaker import SpeakerContrast
from cpc_speech.training.process.hardware import choose_hardware
from cpc_speech.training.step.stepper import Stepper
from cpc_speech.training.teachers import PartTeacher
from tests.helpers import STUDENT, VARIANTS, config_of, curve, read, weights, write_audio

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

AUGMENTED = [
    f"augment.{e}" for e in ("pitch=1", "noise_snr=9", "reverb=0.2", "band_reject=500", "time_mask=0.05")
]


@pytest.fixture
def little_memory():
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2e9 / torch.cuda.get_device_properties(0).total_memory)
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def objective_for(stage, config, batch):
    if stage == "cpc":
        return Contrastive(CPC(config.model), config.loss).cuda()
    if stage == "voice":
        return SpeakerContrast(Voice(config.voice), config.speaker).cuda()
    teacher = PartTeacher(CPC(config.model).cuda())
    objective = ClusterPrediction(Student(config.student), config.clusters, teacher).cuda()
    objective.fit_clusters([batch.to(objective.model.device)])
    return objective


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(
    ("stage", "words"),
    [
        *(("cpc", words) for words in (*VARIANTS.values(), AUGMENTED)),
        ("student", STUDENT),
        ("voice", STUDENT),
    ],
    ids=[*VARIANTS, "augmented", "student", "voice"],
)
def test_graphs_replay_the_eager_step_and_neither_waits(stage, words, precision):
    config, hardware, results = config_of(*words), choose_hardware("cuda", precision, graphs=True), []
    audio = torch.randn(8, 4, 5120).pin_memory()
    lengths = torch.tensor([5120, 5120, 4000, 5120]).pin_memory()
    for graphs in (False, True):
        hardware.seed(0)
        objective = objective_for(stage, config, Inputs(audio[0], lengths, lengths))
        settings = config.optim.model_copy(update={"cuda_graphs": graphs, "ema": 0.9})
        stepper = Stepper(objective, Augmenter(config.augment), settings, hardware, 0)
        for step in range(8):
            torch.cuda.set_sync_debug_mode("error" if step > 3 else "default")
            try:
                outcome = stepper.step(step, {step: Inputs(audio[step], lengths, lengths)}, 1e-4 * step)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        results.append((outcome.totals["loss"], outcome.gradient_norms))
        assert len(stepper.graphs.captured) == 2 * graphs
    torch.testing.assert_close(*results, rtol=0.03, atol=0, equal_nan=precision == "fp16")


def test_training_learns_and_resumes_on_either_device(train, cpc):
    words = [
        "device=cuda",
        "precision=auto",
        "num_workers=2",
        "validation.figures=true",
        "optim.accumulate=2",
    ]
    train(*words, "max_steps=300", "validate_every=100", "log_every=50")
    cpc("train", "resume=1", "max_steps=310", "device=cpu", "precision=fp32")
    cpc("train", "resume=2", "max_steps=320", "device=cuda", "precision=fp16")
    losses = curve(3, "loss.valid")
    assert losses[320] < 0.97 * losses[0] and losses[320] == pytest.approx(losses[300], rel=0.03)


def test_a_bad_step_is_skipped_inside_a_graph():
    config, hardware = config_of(), choose_hardware("cuda", "bf16", graphs=True)
    stepper = Stepper(
        Contrastive(CPC(config.model), config.loss).cuda(),
        Augmenter(config.augment),
        OptimSettings(cuda_graphs=True),
        hardware,
        0,
    )
    lengths, moved = torch.full((4,), 5120), []
    for step, scale in enumerate([1, 1, 1, 1, torch.nan, 1]):
        before = stepper.weights[0].detach().clone()
        stepper.step(step, {step: Inputs(scale * torch.randn(4, 5120), lengths, lengths)}, 1e-3)
        moved.append(not torch.equal(before, stepper.weights[0]))
    assert moved == [True, True, True, True, False, True]


@pytest.mark.parametrize("words", VARIANTS.values(), ids=VARIANTS)
def test_features_equal_the_cpus(train, words):
    train(*words, "max_steps=1", "model.width=64", "model.context_dim=64")
    file = write_audio("a.wav", 3)
    np.testing.assert_allclose(
        load_model("logs/1", "cuda").features(file), load_model("logs/1").features(file), atol=1e-4
    )


def test_auto_batch_size_fits_each_bucket_and_spares_the_weights(cpc, little_memory):
    for number in range(400):
        write_audio(f"corpus/{number}.wav", 0.4 if number % 2 else 4, seed=number)
    words = [
        "paper",
        "corpus=corpus",
        "seed=1",
        "max_steps=12",
        "learning_rate=1e-30",
        "validation.figures=false",
        "num_workers=0",
    ]
    assert "Out of memory" not in cpc("train", *words, "batch_size=auto").err
    sizes = read(1, "info")["batch_sizes"]
    assert 8 < sizes["20480"] < sizes["10240"]
    cpc("train", *words, "max_steps=1")
    torch.testing.assert_close(weights(1), weights(2))


def test_real_out_of_memory_splits_the_batch(cpc, little_memory):
    err = cpc(
        "train", "paper", "batch_size=256", "max_steps=5", "validation.figures=false", "num_workers=0"
    ).err
    assert err.count("Out of memory") == 1 and 5 in curve(1, "loss.train")
