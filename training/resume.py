"""A run's config: the given settings over the default recipe, or over the run that they continue."""

from typing import Any

from cpc_speech.configs.resolve import (
    Flat,
    as_meant,
    check,
    check_resumed,
    finetuning,
    flatten,
    read_words,
    recipe,
)
from cpc_speech.configs.schema import Config
from cpc_speech.tracking.records import RunRecord, find_parent, locate


def _settings_of(reference: str, log_dir: str) -> Flat:
    """Of the model that a run starts from."""
    from cpc_speech.model.storage import read_settings  # imports torch

    return flatten(read_settings(locate(reference, log_dir)))


def continued(given: Flat, base: Flat) -> tuple[Config, RunRecord | None]:
    """`base` is the default recipe. A run takes its model's settings from the one that it starts from."""
    config = check(given, base := base | (finetuning() if given.get("label") else {}))
    if not (parent := find_parent(config.resume, config.job, config.log_dir)):
        return check(
            given, base | _settings_of(config.start, config.log_dir)
        ) if config.start else config, None
    if config.resume and parent.folder != locate(config.resume, config.log_dir):
        given = given | {"start_epoch": None}  # a requeued job has gone back to that epoch already
    return check_resumed(given, flatten(parent.config) | {"log_dir": str(parent.folder.parent)}), parent


def load_config(*words: str, **settings: Any) -> Config:
    """From what follows `with` on the command line, then keywords. A section's keyword takes a dict."""
    given = read_words(words) | as_meant(flatten(settings))
    return continued(given, recipe("default"))[0]
