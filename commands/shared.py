"""From settings to what the commands that use a model take."""

import logging
from pathlib import Path

from cpc_speech.configs.classes import import_class
from cpc_speech.configs.schema import Config
from cpc_speech.data.corpus import Corpus, load_corpus
from cpc_speech.data.demo import demo_corpus
from cpc_speech.data.phones import Alignments, read_alignments
from cpc_speech.model.cpc import CPC
from cpc_speech.model.errors import InputError
from cpc_speech.model.storage import ModelFile, read_model_file
from cpc_speech.tracking.records import locate
from cpc_speech.training.hardware import choose_hardware
from cpc_speech.training.launch import own_place
from cpc_speech.validation.sources import NetworkSource

log = logging.getLogger("cpc")


def open_model(config: Config) -> ModelFile:
    if not config.checkpoint:
        raise InputError("set checkpoint to a run id, a run folder or a model file")
    file = read_model_file(locate(config.checkpoint, config.log_dir), import_class(config.network, CPC))
    file.model.to(choose_hardware(config.device, local_rank=own_place().local_rank).device)
    log.info("Model: %s (step %d)", file.path, file.step)
    return file


def open_source(config: Config) -> NetworkSource:
    return NetworkSource(open_model(config), config.layer)


def open_corpus(config: Config) -> Corpus:
    corpus = load_corpus(config.corpus, config.audio_root, config.data)
    log.info("Corpus: %s", corpus.table.describe())
    return corpus


def open_phones(config: Config, corpus: Corpus) -> Alignments | None:
    """The demo corpus brings its own."""
    path = config.phones or (None if config.corpus else demo_corpus(config.data.cache) / "phones.ctm")
    return read_alignments(Path(path), corpus.table) if path else None


def output_path(config: Config, what: str = "the folder for the results") -> Path:
    if not config.out:
        raise InputError(f"set out to {what}")
    return Path(config.out)
