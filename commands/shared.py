"""From settings to what the commands that use a model take."""

import logging
from pathlib import Path
from typing import NamedTuple

from cpc_speech.configs.classes import import_classes
from cpc_speech.configs.schema import Config
from cpc_speech.configs.values import as_list
from cpc_speech.data.corpus import Corpus, load_corpus
from cpc_speech.data.demo import demo_corpus
from cpc_speech.data.phones import Alignments, read_alignments
from cpc_speech.model.bundle import Model
from cpc_speech.model.errors import InputError
from cpc_speech.model.networks.base import Network
from cpc_speech.model.settings import ALL_LAYERS, FRAMES_PER_SECOND
from cpc_speech.tracking.records import locate_source, titles_of
from cpc_speech.training.process.hardware import Hardware, choose_hardware
from cpc_speech.training.process.launch import own_place
from cpc_speech.validation.sources.base import FeatureSource
from cpc_speech.validation.sources.network import NetworkSource
from cpc_speech.validation.sources.opening import layers_of, open_every_layer, open_source
from cpc_speech.validation.sources.stored import StoredFeatures

log = logging.getLogger("cpc")


class Opened(NamedTuple):
    source: FeatureSource
    model: str  # what tables call it
    layer: str = ""  # if one was asked for

    @property
    def title(self) -> str:
        return f"{self.model} {self.layer}".strip()


def open_inputs(config: Config, precision: str) -> tuple[list[Opened], Corpus]:
    """The corpus is slow to read, so a bad checkpoint is refused first."""
    opened = open_checkpoints(config, precision)
    corpus = open_corpus(config)
    for name in as_list(config.features):
        opened.append(Opened(StoredFeatures(name, corpus.table, config.frame_rate), name))
    return opened, corpus


def open_checkpoints(config: Config, precision: str) -> list[Opened]:
    """Each at each of the layers that is of its kind."""
    checkpoints = list(dict.fromkeys(as_list(config.checkpoint)))
    layers = list(dict.fromkeys(as_list(config.layer)))
    folders = as_list(config.features)
    if not checkpoints and not folders:
        raise InputError("set checkpoint to pretrained, a run id, a run folder or a model file")
    if unused := set(layers) - {layer for name in checkpoints for layer in layers_of(name, layers)}:
        raise InputError(
            f"layer={min(unused)} fits no checkpoint: hf: models take numbers, and ours take names"
        )
    if config.frame_rate != FRAMES_PER_SECOND and not folders:
        raise InputError("frame_rate describes a folder of features: set features too")
    hardware = hardware_for_features(config.device, precision)
    options = (hardware.device, import_classes(config.network, Network), hardware.precision)
    opened = []
    for name, model in titles_of(checkpoints, config.log_dir).items():
        place = locate_source(name, config.log_dir)
        own_layers = layers_of(name, layers) or [""]
        if ALL_LAYERS in own_layers:
            sources = open_every_layer(place, *options)
        else:
            sources = {layer: open_source(place, layer or None, *options) for layer in own_layers}
        for layer, source in sources.items():
            opened.append(Opened(source, model, layer))
            log.info("Model: %s", source.title)
    return opened


def hardware_for_features(device: str, precision: str) -> Hardware:
    if precision == "fp16":
        raise InputError("precision=fp16 is for training: features are computed in fp32 or bf16")
    return choose_hardware(device, precision, own_place().local_rank)


def only(opened: list[Opened]) -> FeatureSource:
    if len(opened) > 1:
        titles = ", ".join(each.title for each in opened)
        raise InputError(f"this command takes one model and layer, not {titles}")
    return opened[0].source


def open_model(config: Config) -> Model:
    source = only(open_checkpoints(config, "fp32"))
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
