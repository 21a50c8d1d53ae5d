"""One file per command. An untracked one has `run(config)`.

A tracked one has `prepare(config, parent) -> Job`, which does everything that can be refused, so
that bad input leaves no run folder.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from cpc_speech.configs.data import DataSettings
from cpc_speech.configs.schema import Config, TrainingSettings

if TYPE_CHECKING:
    from cpc_speech.tracking.tracker import Tracker


ALWAYS = ("log_dir", "seed", "device", "data.cache_dir")
CORPUS = ("corpus", "audio_root", *(f"data.{key}" for key in DataSettings.model_fields if key != "window"))
MODEL = ("checkpoint", "layer", "out")
TRAINING = (*CORPUS, "data", "comet", *TrainingSettings.model_fields)


class Command(NamedTuple):
    help: str
    settings: tuple[str, ...] = ()  # the keys and sections that it uses, besides ALWAYS
    tracked: bool = False


class Job(NamedTuple):
    config: Config
    work: Callable[["Tracker"], float | None]  # returns the run's result
    parent: tuple[Path, int] | None = None  # the run and step that it continues


COMMANDS = {
    "train": Command("train (the default); with no corpus, on the synthetic demo", TRAINING, tracked=True),
    "probe": Command(
        "speaker, phone and verification scores of checkpoint, beside baselines",
        (*CORPUS, *MODEL, "phones", "comet", "probe"),
        tracked=True,
    ),
    "abx": Command("ABX error of checkpoint", (*CORPUS, *MODEL, "phones", "comet", "abx"), tracked=True),
    "extract": Command("write out/<utterance id>.npy, [frames, dim], 100 frames a second", CORPUS + MODEL),
    "units": Command(
        "fit k-means on the features and write discrete units", (*CORPUS, *MODEL, "phones", "units")
    ),
    "export": Command("write an ONNX model", MODEL),
    "download": Command("fetch a LibriSpeech subset", ("download", "out")),
    "inspect": Command("summarise a corpus and list its bad files", (*CORPUS, "out")),
    "runs": Command("list and compare runs", ("runs",)),
    "dashboard": Command("open TensorBoard on 127.0.0.1", ("port",)),
    "sync": Command("copy runs to the MongoDB at CPC_MONGO_URL"),
    "print_config": Command("print every setting with its value and help", tuple(Config.model_fields)),
}
