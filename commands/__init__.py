"""The commands: settings in, one library call, print. An untracked one is `function(config)`.

A tracked one is `function(config, parent) -> Job`, which does everything that can be refused, so
that bad input leaves no run folder.
"""

import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from cpc_speech.configs.schema import Config

if TYPE_CHECKING:
    from cpc_speech.tracking.tracker import Tracker


class Job(NamedTuple):
    config: Config
    work: Callable[[Path | None, "Tracker"], float | None]  # takes the run folder, returns the result
    parent_step: int = 0  # from which it continues its parent


class Command(NamedTuple):
    function: str  # imported when it is needed
    help: str
    tracked: bool = False
    on_every_rank: bool = False  # under torchrun; otherwise the first process does it alone

    def __call__(self, *arguments: Any) -> Any:
        return pkgutil.resolve_name(f"{__name__}.{self.function}")(*arguments)


COMMANDS = {
    "train": Command(
        "train:train",
        "train a model (the default command); with no corpus, on the synthetic demo",
        tracked=True,
        on_every_rank=True,
    ),
    "finetune": Command(
        "train:train",
        "train checkpoint to transcribe or to classify, on the corpus's column label",
        tracked=True,
        on_every_rank=True,
    ),
    "predict": Command(
        "apply:predict", "write a fine-tuned model's out/predictions.tsv, and words.ctm with times"
    ),
    "align": Command("apply:align", "time the corpus's transcripts: out/words.ctm and out/symbols.ctm"),
    "probe": Command(
        "evaluate:probe", "speaker, phone and verification scores, beside baselines", tracked=True
    ),
    "abx": Command("evaluate:abx", "the ABX error of checkpoint on triphones", tracked=True),
    "extract": Command(
        "apply:extract",
        "write out/<utterance id>.npy, [frames, dim], 100 frames a second",
        on_every_rank=True,
    ),
    "embed": Command(
        "apply:embed", "write out/<utterance id>.npy, one speaker vector each", on_every_rank=True
    ),
    "units": Command("apply:units", "write discrete units, by k-means"),
    "export": Command("apply:export", "write an ONNX model"),
    "download": Command("download:run", "fetch a LibriSpeech subset"),
    "inspect": Command("inspect:run", "summarise a corpus and list its bad files"),
    "runs": Command("runs:runs", "list and compare runs"),
    "dashboard": Command("runs:dashboard", "open TensorBoard on 127.0.0.1"),
    "sync": Command("runs:sync", "copy runs to the MongoDB at CPC_MONGO_URL"),
}
SACRED_COMMANDS = {
    "print_config": "print every setting with its value and help",
    "print_named_configs": "list the recipes",
    "print_dependencies": "list the packages in use",
    "save_config": "write the config to config_filename, by default config.json",
}
