"""`extract`, `units` and `export`: a model's output, written to files."""

import logging
from importlib.util import find_spec

from cpc_speech.commands.shared import open_corpus, open_model, open_phones, open_source, output_path
from cpc_speech.configs.schema import Config
from cpc_speech.data.files import write_atomically
from cpc_speech.model.errors import InputError
from cpc_speech.model.export import to_onnx
from cpc_speech.training.launch import own_place
from cpc_speech.validation.extract import Extracted, write_features
from cpc_speech.validation.units import write_units

log = logging.getLogger("cpc")


def extract(config: Config) -> Extracted:
    out, source, place = output_path(config), open_source(config), own_place()
    done = write_features(source, open_corpus(config), out, place.rank, place.size)
    log.info(
        "Wrote %d files of [frames, %d] to %s; %d were there already.",
        done.written,
        source.dim,
        out,
        done.kept,
    )
    return done


def units(config: Config) -> dict[str, float]:
    out, source, corpus = output_path(config), open_source(config), open_corpus(config)
    scores = write_units(source, corpus, out, open_phones(config, corpus), config.units, config.seed or 0)
    for name, score in scores.items():
        log.info("%s: %.3f", name.replace("_", " ").capitalize(), score)
    log.info("Results are in %s: units.txt, centroids.npy, units.json", out)
    return scores


def export(config: Config) -> None:
    out = output_path(config, "the file to write, such as model.onnx")
    if out.suffix.lower() != ".onnx":  # nor can a slip overwrite a model file
        raise InputError(f"out={out} must be a file whose name ends in .onnx")
    if not find_spec("onnx"):
        raise InputError("export needs the onnx package: pip install onnx")
    model = open_model(config).model
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, to_onnx(model, config.layer))
    dim = model.dim(config.layer)
    log.info("Wrote %s: audio [batch, samples] at 16 kHz to features [batch, frames, %d]", out, dim)
