"""`units`: one line of k-means units per utterance."""

import logging
from pathlib import Path

import numpy as np

from cpc_speech.commands.shared import (
    describe_model,
    open_corpus,
    open_model,
    open_phones,
    output_path,
    write_summary,
)
from cpc_speech.configs.schema import Config
from cpc_speech.data.files import atomic
from cpc_speech.data.locks import check_writable, exclusive
from cpc_speech.data.phones import UNLABELLED
from cpc_speech.validation.units import Quantiser, phone_agreement

log = logging.getLogger("cpc")


def run(config: Config) -> None:
    check_writable(out := output_path(config), "out")
    with exclusive(out / ".lock-0", f"another command is writing to {out}"):
        _write_units(config, out)


def _write_units(config: Config, out: Path) -> None:
    file, corpus = open_model(config), open_corpus(config)
    phones = open_phones(config, corpus)
    quantiser = Quantiser(file.learner.model, config.layer, corpus, config.units, config.seed or 0)
    counts = np.zeros((config.units.clusters, len(phones.names) if phones else 0))
    with atomic(out / "units.txt") as lines:
        for row, units in quantiser.units():
            name = corpus.table.id[row]
            lines.write(f"{name}\t{' '.join(map(str, units.tolist()))}\n".encode())
            if phones:
                labels = phones.frames(name, len(units))
                np.add.at(counts, (units[labels != UNLABELLED], labels[labels != UNLABELLED]), 1)
    with atomic(out / "centroids.npy") as npy:
        np.save(npy, quantiser.centroids)

    scores = phone_agreement(counts) if counts.any() else {}
    summary = {"model": describe_model(file), "layer": config.layer, **config.units.model_dump(), **scores}
    write_summary("units.json", summary, out)
    for name, score in scores.items():
        log.info("%s: %.3f", name.replace("_", " ").capitalize(), score)
    log.info("Results are in %s: units.txt, centroids.npy, units.json", out)
