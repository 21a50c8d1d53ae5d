"""`inspect`: what a corpus holds, and every file that is wrong with it."""

import logging

import numpy as np

from cpc_speech.configs.schema import Config
from cpc_speech.data.corpus import read_corpus
from cpc_speech.data.decoded import decode_all
from cpc_speech.model.audio import AudioError
from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import SAMPLE_RATE

log = logging.getLogger("cpc")

PERCENTILES = {"shortest": 0, "5%": 5, "median": 50, "95%": 95, "longest": 100}


def run(config: Config) -> None:
    table, problems, files = read_corpus(config.corpus, config.audio_root, config.data)
    if len(table):
        rates = zip(*np.unique(table.rate, return_counts=True), strict=True)
        spread = {name: np.percentile(table.length, at) / SAMPLE_RATE for name, at in PERCENTILES.items()}
        log.info("Corpus: %s", table.describe())
        log.info("Files: %s", f"{files:,}")
        log.info("Rates: %s", ", ".join(f"{rate} Hz ({count:,})" for rate, count in rates))
        log.info("Durations: %s", ", ".join(f"{name} {seconds:.2f} s" for name, seconds in spread.items()))
    for file, reason in problems.items():
        log.info("Problem: %s: %s", file, reason)
    # Headers do not show damage further in. Everything above is out before this slow part begins.
    for row, _, audio in decode_all(table):
        if isinstance(audio, AudioError) and table.file[row] not in problems:
            problems[table.file[row]] = audio.reason
            log.info("Problem: %s", audio)
    log.info("Problem files: %d", len(problems))
    if not len(table):
        raise InputError(f"{config.corpus} holds no usable audio")
