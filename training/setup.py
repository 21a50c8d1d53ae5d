"""What a run's data and first weights must be, given its model."""

import os

import numpy as np

from cpc_speech.data.plan import WindowShape
from cpc_speech.model.cpc import Learner
from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import LossSettings, ModelSettings
from cpc_speech.model.storage import ModelFile
from cpc_speech.training.hardware import Hardware


def window_shape(samples: int, model: ModelSettings, loss: LossSettings) -> WindowShape:
    skipped = loss.skipped(model)
    return WindowShape(samples, model.hop, (skipped + 2) * model.hop, (loss.steps - 1) * model.hop)


def windows_together(batch_size: int, model: ModelSettings, loss: LossSettings) -> int:
    """How many windows in a row share a speaker. The voice stream needs others beside them."""
    if loss.negatives_from != "speaker":
        return 1
    return max(1, batch_size // 4) if model.voice_dim else batch_size


def worker_count(wanted: int | None, hardware: Hardware, processes: int) -> int:
    """On a CPU, workers would only take cores from the step."""
    if wanted is not None:
        return wanted
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return 0 if hardware.device.type == "cpu" else max(1, min(8, cores // processes - 1))


def start_from(learner: Learner, source: ModelFile) -> np.ndarray:
    """Copy the network, and the predictors if the task is the same. Returns what the source heard."""
    own = learner.model.settings
    for name, value in source.learner.model.settings:
        if name != "dropout" and value != getattr(own, name):
            raise InputError(f"init_from has model.{name}={value}, but this run has {getattr(own, name)}")
    learner.model.load_state_dict(source.learner.model.state_dict())
    if source.learner.settings == learner.settings:
        learner.losses.load_state_dict(source.learner.losses.state_dict())
    return source.seen
