"""A run's config: the given settings over the default recipe, or over the run that they continue."""

from typing import Any

from cpc_speech.configs.resolve import Flat, as_meant, check, check_resumed, flatten, read_words
from cpc_speech.configs.schema import Config
from cpc_speech.tracking.records import RunRecord, find_parent, locate


def continued(given: Flat, config: Config) -> tuple[Config, RunRecord | None]:
    """`config` is what `given` means for a new run."""
    if not (parent := find_parent(config.resume, config.job, config.log_dir)):
        return config, None
    if config.resume and parent.folder != locate(config.resume, config.log_dir):
        given = given | {"start_epoch": None}  # a requeued job has gone back to that epoch already
    return check_resumed(given, flatten(parent.config) | {"log_dir": str(parent.folder.parent)}), parent


def load_config(*words: str, **settings: Any) -> Config:
    """From what follows `with` on the command line, then keywords. A section's keyword takes a dict."""
    given = read_words(words) | as_meant(flatten(settings))
    return continued(given, check(given))[0]
