"""`export`: an ONNX model with free batch and length."""

import logging
from importlib.util import find_spec

from cpc_speech.commands.shared import open_model, output_path
from cpc_speech.configs.schema import Config
from cpc_speech.data.files import write_atomically
from cpc_speech.model.errors import InputError
from cpc_speech.model.export import to_onnx

log = logging.getLogger("cpc")


def run(config: Config) -> None:
    out = output_path(config, "the file to write, such as model.onnx")
    if out.suffix.lower() != ".onnx":  # nor can a slip overwrite a model file
        raise InputError(f"out={out} must be a file whose name ends in .onnx")
    if not find_spec("onnx"):
        raise InputError("export needs the onnx package: pip install onnx")
    model = open_model(config).learner.model
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, to_onnx(model, config.layer))
    log.info(
        "Wrote %s: audio [batch, samples] at 16 kHz to features [batch, frames, %d]",
        out,
        model.dim(config.layer),
    )
