"""`train` and `finetune`. They differ only in the stages that their configs give."""

from pathlib import Path

from cpc_speech.commands import Job
from cpc_speech.configs.schema import Config
from cpc_speech.tracking.records import RunRecord
from cpc_speech.tracking.tracker import Tracker
from cpc_speech.training.train import Training


def train(config: Config, parent: RunRecord | None) -> Job:
    training = Training(config, parent)

    def work(folder: Path | None, tracker: Tracker) -> float | None:
        return training.run(folder, tracker).metrics.get(training.config.validation.best)

    return Job(training.config, work, training.state.progress.step)
