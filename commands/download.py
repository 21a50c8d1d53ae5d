"""`download`: fetch a LibriSpeech subset."""

import logging
from pathlib import Path

from cpc_speech.configs.schema import Config
from cpc_speech.data.download import download_librispeech

log = logging.getLogger("cpc")


def run(config: Config) -> None:
    settings = config.download
    folder = download_librispeech(
        settings.subset, Path(config.out or "corpora"), settings.url, settings.sha256
    )
    log.info("Ready: corpus=%s", folder)
