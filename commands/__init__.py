"""The commands: settings in, one library call, print. An untracked one is `function(config)`.

A tracked one is `function(config, parent) -> Job`, which does everything that can be refused, so
that bad input leaves no run folder.
"""

import logging
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from cpc_speech.configs.data import DataSettings
from cpc_speech.configs.resolve import RECIPES, Flat, flatten, recipe
from cpc_speech.configs.schema import Config, TrainingSettings
from cpc_speech.model.errors import InputError

if TYPE_CHECKING:
    from cpc_speech.tracking.tracker import Tracker

log = logging.getLogger("cpc")

ALWAYS = ("log_dir", "seed", "device", "data.cache_dir")
CORPUS = ("corpus", "audio_root", *(f"data.{key}" for key in DataSettings.model_fields if key != "window"))
MODEL = ("checkpoint", "network", "layer", "out")
TRAINING = (*CORPUS, "data", "comet", "network", *TrainingSettings.model_fields)
FEATURES = (*CORPUS, *MODEL, "features", "frame_rate")
SCORING = (*FEATURES, "phones", "comet")


class Job(NamedTuple):
    config: Config
    work: Callable[[Path | None, "Tracker"], float | None]  # takes the run folder, returns the result
    parent_step: int = 0  # from which it continues its parent


class Command(NamedTuple):
    function: str  # imported when it is needed
    help: str
    settings: tuple[str, ...] = ()  # the keys and sections that it uses, besides ALWAYS
    tracked: bool = False

    def __call__(self, *arguments: Any) -> Any:
        return pkgutil.resolve_name(f"{__name__}.{self.function}")(*arguments)

    @property
    def resumes(self) -> bool:
        return "resume" in self.settings

    @property
    def sections(self) -> set[str]:
        return {key.partition(".")[0] for key in (*ALWAYS, *self.settings)}


COMMANDS = {
    "train": Command(
        "train:train", "train (the default); with no corpus, on the synthetic demo", TRAINING, True
    ),
    "finetune": Command(
        "train:finetune",
        "train checkpoint to transcribe or to classify, on label",
        (*TRAINING, "checkpoint", "label", "finetune"),
        True,
    ),
    "predict": Command(
        "apply:predict",
        "write a fine-tuned model's out/predictions.tsv",
        (*CORPUS, "checkpoint", "network", "out"),
    ),
    "probe": Command(
        "evaluate:probe",
        "speaker, phone and verification scores, beside baselines",
        (*SCORING, "label", "probe"),
        True,
    ),
    "abx": Command("evaluate:abx", "ABX error of checkpoint", (*SCORING, "abx"), True),
    "extract": Command(
        "apply:extract",
        "write out/<utterance id>.npy, [frames, dim], 100 frames a second",
        (*FEATURES, "dtype"),
    ),
    "embed": Command(
        "apply:embed", "write out/<utterance id>.npy, one speaker vector each", (*FEATURES, "dtype")
    ),
    "units": Command("apply:units", "write discrete units, by k-means", (*FEATURES, "phones", "units")),
    "export": Command("apply:export", "write an ONNX model", MODEL),
    "download": Command("download:run", "fetch a LibriSpeech subset", ("download", "out")),
    "inspect": Command("inspect:run", "summarise a corpus and list its bad files", (*CORPUS, "out")),
    "runs": Command("runs:runs", "list and compare runs", ("runs",)),
    "dashboard": Command("runs:dashboard", "open TensorBoard on 127.0.0.1", ("port",)),
    "sync": Command("runs:sync", "copy runs to the MongoDB at CPC_MONGO_URL"),
}
SACRED_COMMANDS = {
    "print_config": "print every setting with its value and help",
    "print_named_configs": "list the recipes",
    "print_dependencies": "list the packages in use",
    "save_config": "write the config to config_filename, by default config.json",
}


def check_used(name: str, source: str | None, settings: Flat) -> None:
    """Refuse settings that a command would ignore. A file, the `source`, may serve several commands."""
    used, defaults = ALWAYS + COMMANDS[name].settings, flatten(Config().model_dump()) | recipe("default")
    foreign = [
        key for key in settings if key in defaults and key not in used and key.split(".")[0] not in used
    ]
    if "checkpoint" in foreign and settings["checkpoint"] and name == "train":
        raise InputError(
            "train takes no checkpoint: resume= continues a run, and init_from= starts from its weights"
        )
    if foreign and (not source or source in RECIPES):
        raise InputError(f"{name} does not use {source or foreign[0]}")
    if changed := [key for key in foreign if str(settings[key]).lower() != str(defaults[key]).lower()]:
        log.warning("%s does not use these settings of %s: %s", name, source, ", ".join(changed))
