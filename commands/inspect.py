"""`inspect`: what a corpus holds, and every file that is wrong with it."""

import logging
from pathlib import Path

from cpc_speech.configs.schema import Config
from cpc_speech.data.inspection import inspect_corpus
from cpc_speech.model.errors import InputError

log = logging.getLogger("cpc")


def run(config: Config) -> dict[str, float]:
    out = Path(config.out) if config.out else None
    inspection = inspect_corpus(config.corpus, config.audio_root, config.data, out)
    for line in inspection.report():
        log.info("%s", line)
    if not len(inspection.table):
        raise InputError(f"{config.corpus} holds no usable audio")
    return inspection.summary()
