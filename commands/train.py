"""`train` and `finetune`."""

from pathlib import Path

from cpc_speech.commands import Job
from cpc_speech.configs.schema import Config
from cpc_speech.model.errors import InputError
from cpc_speech.tracking.records import RunRecord
from cpc_speech.tracking.tracker import Tracker
from cpc_speech.training.train import Training


def train(config: Config, parent: RunRecord | None, tuning: bool = False) -> Job:
    if parent and parent.config.get("label") and not tuning:
        raise InputError(f"run {parent.folder.name} is a fine-tuning run: resume it with finetune")
    training = Training(config, parent)

    def work(folder: Path | None, tracker: Tracker) -> float | None:
        return training.run(folder, tracker).metrics.get(config.validation.best)

    return Job(training.config, work, training.state.progress.step)


def finetune(config: Config, parent: RunRecord | None) -> Job:
    if not config.label:
        raise InputError("set label to a column of the corpus: label=text is its transcripts")
    if isinstance(config.checkpoint, list) or config.objective or (config.checkpoint and config.init_from):
        raise InputError("finetune takes one checkpoint, and no objective")
    if config.finetune.frozen and not config.start:
        raise InputError("finetune.frozen needs a checkpoint")
    return train(config, parent, tuning=True)
