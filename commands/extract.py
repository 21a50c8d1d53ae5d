"""`extract`: one .npy of features per utterance."""

import logging

from cpc_speech.commands.shared import describe_model, open_corpus, open_model, output_path
from cpc_speech.configs.schema import Config
from cpc_speech.training.launch import own_place
from cpc_speech.validation.extract import extract

log = logging.getLogger("cpc")


def run(config: Config) -> None:
    out, file, corpus, place = output_path(config), open_model(config), open_corpus(config), own_place()
    model, layer = file.learner.model, config.layer
    written, kept = extract(model, layer, describe_model(file), corpus, out, place.rank, place.size)
    log.info(
        "Wrote %d files of [frames, %d] to %s; %d were there already.", written, model.dim(layer), out, kept
    )
