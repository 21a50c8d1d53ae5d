"""What a run's data and first weights must be, given its config."""

import logging

import numpy as np

from cpc_speech.configs.schema import Config
from cpc_speech.data.augment import Augmenter, read_noise
from cpc_speech.data.corpus import BadFiles, load_corpus
from cpc_speech.data.parallel import cores
from cpc_speech.data.plan import WindowShape
from cpc_speech.data.sample import sample_windows
from cpc_speech.data.split import Split, split_corpus
from cpc_speech.model.errors import InputError
from cpc_speech.model.objectives.base import Objective
from cpc_speech.model.settings import LossSettings, ModelSettings
from cpc_speech.model.storage import read_model_file
from cpc_speech.model.vocabulary import Vocabulary
from cpc_speech.tracking.records import locate
from cpc_speech.training.finetune import labelled_split
from cpc_speech.training.hardware import Hardware
from cpc_speech.training.launch import own_place

log = logging.getLogger("cpc")

CALIBRATION_WINDOWS = 128


def window_shape(samples: int, model: ModelSettings, loss: LossSettings) -> WindowShape:
    skipped = loss.skipped(model)
    return WindowShape(samples, model.hop, (skipped + 2) * model.hop, (loss.steps - 1) * model.hop)


def windows_together(batch_size: int, model: ModelSettings, loss: LossSettings) -> int:
    """How many windows in a row share a speaker. The voice branch needs others beside them."""
    if loss.negatives_from != "speaker":
        return 1
    return max(1, batch_size // 4) if model.voice_dim else batch_size


def worker_count(wanted: int | None, hardware: Hardware) -> int:
    """On a CPU, workers would only take cores from the step."""
    if wanted is not None:
        return wanted
    return 0 if hardware.device.type == "cpu" else max(1, min(8, cores() // own_place().local_size - 1))


def read_data(config: Config, legacy: bool = False) -> tuple[Split, WindowShape, Vocabulary | None, BadFiles]:
    corpus = load_corpus(config.corpus, config.audio_root, config.data, legacy)
    valid = (
        load_corpus(config.valid_corpus, config.audio_root, config.data, legacy).table
        if config.valid_corpus
        else None
    )
    vocabulary, shape = None, window_shape(config.data.window, config.model, config.loss)
    if config.label:
        split, shape, vocabulary = labelled_split(corpus.table, valid, config)
    else:
        split = split_corpus(corpus.table, valid, shape)
    log.info("Corpus: %s", corpus.table.describe())
    log.info("Speakers: %s", corpus.table.describe_speakers())
    log.info("Held out: %s", split.valid.describe())
    return split, shape, vocabulary, corpus.bad_files


def make_augmenter(config: Config, hardware: Hardware, seed: int, legacy: bool = False) -> Augmenter:
    if not config.augment.noise_corpus:
        return Augmenter(config.augment)
    noise = load_corpus(config.augment.noise_corpus, None, config.data.for_noise())
    return Augmenter(config.augment, read_noise(noise, seed).to(hardware.device))


def initialise(objective: Objective, config: Config, split: Split) -> np.ndarray:
    """Set the weights of a new run, and return the keys of the utterances that they will have seen."""
    model = objective.model
    if not config.start:
        shape = window_shape(config.data.window, config.model, config.loss)
        model.calibrate(sample_windows([split.train], shape, CALIBRATION_WINDOWS).audio)
        return split.seen
    source = read_model_file(locate(config.start, config.log_dir), type(model))
    for name, value in source.model.settings:
        if name != "dropout" and value != (own := getattr(model.settings, name)):
            raise InputError(f"{config.start} has model.{name}={value}, but this run has {own}")
    model.load_state_dict(source.model.state_dict())
    if (
        source.loss == objective.settings and not config.label
    ):  # the task is the same, so its predictors serve too
        objective.load_state_dict(source.loss_weights, strict=False)
    return np.union1d(split.seen, source.seen)
