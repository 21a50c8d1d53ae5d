"""`extract`, `embed`, `units`, `predict`, `align` and `export`: a model's output, written to files."""

import logging
from importlib.util import find_spec

from cpc_speech.commands.shared import (
    hardware_for_features,
    only,
    open_corpus,
    open_inputs,
    open_model,
    open_phones,
    output_path,
)
from cpc_speech.configs.classes import import_classes
from cpc_speech.configs.schema import Config
from cpc_speech.configs.values import as_list
from cpc_speech.data.system.files import write_atomically
from cpc_speech.data.wording import counted
from cpc_speech.model.errors import InputError
from cpc_speech.model.export import to_onnx
from cpc_speech.model.networks.base import Network
from cpc_speech.model.recogniser import Recogniser
from cpc_speech.tracking.records import locate
from cpc_speech.training.process.launch import own_place
from cpc_speech.validation.extract import Extracted, write_features
from cpc_speech.validation.sources.network import NetworkSource
from cpc_speech.validation.sources.opening import load_finetuned
from cpc_speech.validation.transcription.alignments import write_alignments
from cpc_speech.validation.transcription.predictions import write_predictions
from cpc_speech.validation.transcription.times import Timed
from cpc_speech.validation.units import write_units

log = logging.getLogger("cpc")


def extract(config: Config, pooled: bool = False) -> Extracted:
    out = output_path(config)
    sources, corpus = open_inputs(config, "fp32" if config.precision == "auto" else config.precision)
    place = own_place()
    source = only(sources)
    if pooled and not config.layer and isinstance(source, NetworkSource):
        source = source.at(source.model.speaker_layer)
    done = write_features(source, corpus, out, config.dtype, pooled, slice(place.rank, None, place.size))
    shape = f"[{'' if pooled else 'frames, '}{source.dim}]"
    log.info("Wrote %d files of %s to %s; %d were there already.", done.written, shape, out, done.kept)
    return done


def embed(config: Config) -> Extracted:
    return extract(config, pooled=True)


def units(config: Config) -> dict[str, float]:
    out = output_path(config)
    sources, corpus = open_inputs(config, config.precision)
    source = only(sources)
    scores = write_units(source, corpus, out, open_phones(config, corpus), config.units, config.seed or 0)
    for name, score in scores.items():
        log.info("%s: %.6g", name.replace("_", " ").capitalize(), score)
    log.info("Results are in %s: units.txt, centroids.npy, units.json", out)
    return scores


def _open_recogniser(config: Config) -> Recogniser:
    if not isinstance(config.checkpoint, str):
        raise InputError("set checkpoint to one finetune run")
    hardware = hardware_for_features(config.device, config.precision)
    run = locate(config.checkpoint, config.log_dir)
    return load_finetuned(run, hardware.device, import_classes(config.network, Network), hardware.precision)


def align(config: Config) -> dict[str, Timed]:
    out = output_path(config)
    timed = write_alignments(_open_recogniser(config), open_corpus(config), out, config.textgrids)
    log.info("Aligned %s. The times in %s are model-labelled.", counted(len(timed), "utterance"), out)
    return timed


def predict(config: Config) -> dict[str, float]:
    out = output_path(config)
    model = _open_recogniser(config)
    errors = write_predictions(model, open_corpus(config), out, config.textgrids)
    for name, (edits, count) in errors.items():
        unit = "words" if name.endswith("words") else model.vocabulary.kind
        log.info("Error in %s: %.1f%% (%s of %s)", unit, 100 * edits / count, f"{edits:,}", f"{count:,}")
    log.info("Wrote %s", out / "predictions.tsv")
    return {name: edits / count for name, (edits, count) in errors.items()}


def export(config: Config) -> None:
    out = output_path(config, "the file to write, such as model.onnx")
    if out.suffix.lower() != ".onnx":  # nor can a slip overwrite a model file
        raise InputError(f"out={out} must be a file whose name ends in .onnx")
    if not find_spec("onnx"):
        raise InputError("export needs the onnx package: pip install onnx")
    model = open_model(config)
    layer = next(iter(as_list(config.layer)), None)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, to_onnx(model, layer))
    dim = model.dim(layer)
    log.info("Wrote %s: audio [batch, samples] at 16 kHz to features [batch, frames, %d]", out, dim)
    if model.head:
        log.info(
            "It also gives logits [batch, positions, %d], from its fine-tuned head.",
            model.head.output.out_features,
        )
