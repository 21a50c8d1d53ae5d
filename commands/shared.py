"""From settings to what the commands that use a model take."""

import logging
from pathlib import Path

from cpc_speech.configs.classes import import_classes
from cpc_speech.configs.schema import Config
from cpc_speech.configs.values import as_list
from cpc_speech.data.corpus import Corpus, load_corpus
from cpc_speech.data.demo import demo_corpus
from cpc_speech.data.phones import Alignments, read_alignments
from cpc_speech.model.bundle import Model
from cpc_speech.model.errors import InputError
from cpc_speech.model.networks.base import Network
from cpc_speech.model.settings import FRAMES_PER_SECOND
from cpc_speech.tracking.records import locate_source
from cpc_speech.training.process.hardware import choose_hardware
from cpc_speech.training.process.launch import own_place
from cpc_speech.validation.sources.base import FeatureSource
from cpc_speech.validation.sources.network import NetworkSource
from cpc_speech.validation.sources.opening import layers_of, open_source
from cpc_speech.validation.sources.stored import StoredFeatures

log = logging.getLogger("cpc")


def open_inputs(config: Config) -> tuple[dict[str, FeatureSource], Corpus]:
    """The corpus is slow to read, so a bad checkpoint is refused first."""
    sources = open_checkpoints(config)
    corpus = open_corpus(config)
    stored = {
        name: StoredFeatures(name, corpus.table, config.frame_rate) for name in as_list(config.features)
    }
    return sources | stored, corpus


def open_checkpoints(config: Config) -> dict[str, FeatureSource]:
    """Each at each of the layers that is of its kind."""
    checkpoints = as_list(config.checkpoint)
    layers = as_list(config.layer)
    folders = as_list(config.features)
    if not checkpoints and not folders:
        raise InputError("set checkpoint to pretrained, a run id, a run folder or a model file")
    if unused := set(layers) - {layer for name in checkpoints for layer in layers_of(name, layers)}:
        raise InputError(
            f"layer={min(unused)} fits no checkpoint: hf: models take numbers, and ours take names"
        )
    if config.frame_rate != FRAMES_PER_SECOND and not folders:
        raise InputError("frame_rate describes a folder of features: set features too")
    device = choose_hardware(config.device, local_rank=own_place().local_rank).device
    networks = import_classes(config.network, Network)
    sources = {}
    for name in checkpoints:
        place = locate_source(name, config.log_dir)
        for layer in layers_of(name, layers) or [""]:
            source = open_source(place, layer or None, device, networks)
            sources[f"{name} {layer}".strip()] = source
            log.info("Model: %s", source.title)
    return sources


def only(sources: dict[str, FeatureSource]) -> FeatureSource:
    if len(sources) > 1:
        raise InputError(f"this command takes one model and layer, not {', '.join(sources)}")
    return next(iter(sources.values()))


def open_model(config: Config) -> Model:
    source = only(open_checkpoints(config))
    if not isinstance(source, NetworkSource) or not isinstance(source.model, Model):
        raise InputError(f"this command needs a cpc-speech model, which {config.checkpoint} is not")
    return source.model


def open_corpus(config: Config) -> Corpus:
    corpus = load_corpus(config.corpus, config.audio_root, config.data)
    log.info("Corpus: %s", corpus.table.describe())
    return corpus


def open_phones(config: Config, corpus: Corpus) -> Alignments | None:
    """The demo corpus brings its own."""
    path = config.phones or (None if config.corpus else demo_corpus(config.data) / "phones.ctm")
    return read_alignments(Path(path), corpus.table) if path else None


def output_path(config: Config, what: str = "the folder for the results") -> Path:
    if not config.out:
        raise InputError(f"set out to {what}")
    return Path(config.out)
