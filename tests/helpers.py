import json
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import psutil
import pytest
import soundfile
import torch
from safetensors.torch import load_file

from cpc_speech.configs.data import DataSettings
from cpc_speech.data.corpus import load_corpus
from cpc_speech.model import recogniser
from cpc_speech.model.networks.cpc import CPC
from cpc_speech.model.objectives.infonce import Contrastive
from cpc_speech.training.configuration import load_config

ROOT = Path(__file__).resolve().parents[1]
SPEECH = ROOT.parent / "shared" / "speech"
needs_speech = pytest.mark.skipif(not SPEECH.exists(), reason="no real speech beside the checkout")

# Most tests run on the recipe that streams, which has one stage. STUDENT gives the default in small.
SMALL = ["streaming", "model.width=16", "model.context_dim=16", "loss.feedforward=32"]
QUICK = [
    "data.window=5120",
    "batch_size=4",
    "seed=1",
    "device=cpu",
    "precision=fp32",
    "validation.windows=16",
    "validation.figures=false",
]
TINY = [*SMALL, "model.slow_dim=8", *QUICK]
SMALL_STUDENT = ["student.width=16", "student.layers=2", "student.attention=true"]
SMALL_VOICE = [
    "voice.components=4",
    "voice.supervector_dim=10",
    "voice.width=8",
    "voice.layers=1",
    "voice.embedding_dim=6",
    "speaker.batch_size=4",
    "speaker.crop=0.2",
]
STUDENT = ["default", "model.slow_dim=0", "clusters.count=12", *SMALL_STUDENT, *SMALL_VOICE]
SMALL_HEAD = ["finetune.width=8", "finetune.layers=1", "seed=1", "precision=fp32"]
VARIANTS = {
    "streaming": [],
    "convolution": ["model.context=convolution", "model.context_layers=3", "loss.predictor=convolution"],
    "paper": ["paper"],
    "modified": ["modified"],
    "transformer": [
        "model.context=transformer",
        "model.span=5",
        "model.context_layers=2",
        "model.slow_span=7",
    ],
    "mixed": [
        "model.frontend=waveform",
        "model.stride=4",
        "model.context=gru",
        "model.context_layers=2",
        "loss.steps=3",
    ],
    "every frame": [
        "model.stride=1",
        "model.cepstra=0",
        "loss.predictor=shared_transformer",
        "loss.offset=auto",
    ],
}


class Result(NamedTuple):
    out: str
    err: str


def talkative_heads():
    """Within it, a new head does not favour the blank, so that it writes something after a step or two."""
    return mock.patch.object(recogniser, "BLANK_ODDS", 0.1)


def for_finetuning(words):
    """Without the settings of stages that fine-tuning does not have, which it would refuse."""
    return [word for word in words if not word.startswith(("loss.", "clusters.", "voice.", "speaker."))]


def config_of(*words):
    return load_config(*SMALL, "data.window=5120", *words)


def objective_of(*words):
    config = config_of(*words)
    return Contrastive(CPC(config.model), config.loss)


def table_of(source, audio_root=None, **settings):
    sources = [str(Path(s).absolute()) for s in (source if isinstance(source, list) else [source])]
    return load_corpus(
        sources, audio_root and str(Path(audio_root).absolute()), DataSettings(**settings)
    ).table


def write_audio(path, seconds=1.0, rate=16000, seed=0, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(
        path, np.random.default_rng(seed).uniform(-0.3, 0.3, round(seconds * rate)), rate, **options
    )
    return path


def write_corpus(folder="corpus", speakers=3, each=4, seconds=1.0, suffix="wav"):
    return [
        write_audio(f"{folder}/s{speaker}/s{speaker}u{n}.{suffix}", seconds, seed=100 * speaker + n)
        for speaker in range(speakers)
        for n in range(each)
    ]


def save_waveform_model(model_type="wav2vec2", **settings):
    """A tiny random Hugging Face model, in the folder `model`."""
    import transformers

    convolutions = len(transformers.AutoConfig.for_model(model_type).conv_stride)
    config = transformers.AutoConfig.for_model(
        model_type,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        conv_dim=[8] * convolutions,
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        **settings,
    )
    model = transformers.AutoModel.from_config(config).eval()
    model.save_pretrained("model")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained("model")
    return model


def write_transcripts(files, path="texts.csv"):
    """A manifest with a short transcript for each file. Returns the words that fine-tune on it."""
    Path(path).write_text("path,text\n" + "".join(f"{file},ab {file.stem[-1]}\n" for file in files))
    return [f"corpus={path}", "label=text"]


def read(run, name):
    return json.loads((Path("logs", str(run)) / f"{name}.json").read_text())


def curve(run, name):
    series = read(run, "metrics")[name]
    return dict(zip(series["steps"], series["values"], strict=True))


def steps_by_stage(run):
    """For a run with log_every=1: the steps of each stage, by its number from 1."""
    steps = {}
    for step, stage in curve(run, "optim.stage").items():
        steps.setdefault(int(stage), []).append(step)
    return steps


def weights(run, name="last"):
    return load_file(Path("logs", str(run)) / f"{name}.safetensors")


def part_of(run, part, name="last"):
    """The weights of one part of a run's model."""
    return {key: x for key, x in weights(run, name).items() if key.startswith(f"parts.{part}.")}


def same(first, second):
    assert first, "there is nothing to compare"
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def saved_steps(run):
    return sorted(int(path.stem[5:]) for path in Path("logs", str(run), "checkpoints").glob("step-*.pt"))


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def launched(*words, runner=(), program=ROOT / "main.py", **options):
    """The command in a process group of its own. Whatever is left of it ends with the block."""
    command = [sys.executable, *runner, str(program), *map(str, words)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()


def finished(process, status=0):
    output = process.communicate(timeout=200)[0]
    assert status is None or process.returncode == status, output
    return output


def torchrun(processes=2):
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return ["-m", "torch.distributed.run", f"--nproc-per-node={processes}", *address]
