"""One file per command. An untracked one has `run(config)`.

A tracked one has `prepare(config, parent) -> Job`, which does everything that can be refused, so
that bad input leaves no run folder.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from cpc_speech.configs.schema import Config, TrainingSettings, UsageSettings
from cpc_speech.model.settings import Settings

if TYPE_CHECKING:
    from cpc_speech.tracking.tracker import Tracker


class Command(NamedTuple):
    help: str
    tracked: bool = False
    settings: type[Settings] = Settings  # what its run records, besides the common settings


class Job(NamedTuple):
    config: Config
    work: Callable[["Tracker"], float | None]  # returns the run's result
    parent: tuple[Path, int] | None = None  # the run and step that it continues


COMMANDS = {
    "train": Command("train (the default); with no corpus, on the synthetic demo", True, TrainingSettings),
    "probe": Command(
        "speaker, phone and verification scores of checkpoint, beside baselines", True, UsageSettings
    ),
    "abx": Command("ABX error of checkpoint", True, UsageSettings),
    "extract": Command("write out/<utterance id>.npy, [frames, dim], 100 frames a second"),
    "units": Command("fit k-means on the features and write discrete units"),
    "export": Command("write an ONNX model"),
    "download": Command("fetch a LibriSpeech subset"),
    "inspect": Command("summarise a corpus and list its bad files"),
    "runs": Command("list and compare runs"),
    "dashboard": Command("open TensorBoard on 127.0.0.1"),
    "sync": Command("copy runs to the MongoDB at CPC_MONGO_URL"),
    "print_config": Command("print every setting with its value and help"),
}
