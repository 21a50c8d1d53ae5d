"""Wiring shared by the commands that use a trained model."""

import json
import logging
from pathlib import Path
from typing import Any

from cpc_speech.configs.schema import Config
from cpc_speech.data.corpus import Corpus, load_corpus
from cpc_speech.data.demo import demo_corpus
from cpc_speech.data.files import write_atomically
from cpc_speech.data.phones import Alignments, read_alignments
from cpc_speech.model.errors import InputError
from cpc_speech.model.storage import ModelFile, read_model_file
from cpc_speech.tracking.records import locate
from cpc_speech.training.hardware import choose_hardware
from cpc_speech.training.launch import own_place

log = logging.getLogger("cpc")


def open_model(config: Config) -> ModelFile:
    if not config.checkpoint:
        raise InputError("set checkpoint to a run id, a run folder or a model file")
    file = read_model_file(locate(config.checkpoint, config.log_dir))
    file.learner.model.to(choose_hardware(config.device, local_rank=own_place().local_rank).device)
    log.info("Model: %s (step %d)", file.path, file.step)
    return file


def describe_model(file: ModelFile) -> dict[str, Any]:
    settings = file.learner.model.settings.model_dump()
    return {"file": str(file.path), "step": file.step, "sha256": file.digest, "settings": settings}


def open_corpus(config: Config) -> Corpus:
    corpus = load_corpus(config.corpus, config.audio_root, config.data)
    log.info("Corpus: %s", corpus.table.describe())
    return corpus


def open_phones(config: Config, corpus: Corpus) -> Alignments | None:
    """The demo corpus brings its own."""
    if config.phones:
        return read_alignments(Path(config.phones), corpus.table)
    return (
        None
        if config.corpus
        else read_alignments(demo_corpus(config.data.cache) / "phones.ctm", corpus.table)
    )


def output_path(config: Config, what: str = "the folder for the results") -> Path:
    if not config.out:
        raise InputError(f"set out to {what}")
    return Path(config.out)


def write_summary(name: str, summary: dict[str, Any], *folders: str | Path | None) -> None:
    for folder in map(Path, filter(None, folders)):
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / name, json.dumps(summary, indent=2).encode())
