"""From sources of settings to a checked config. `training/configuration.py` adds what earlier runs decide."""

import logging
from collections.abc import Callable

from cpc_speech.configs.checking import validate
from cpc_speech.configs.keys import (
    Flat,
    commands_of,
    flatten,
    is_setting,
    is_used_by,
    is_used_in,
    neutral,
    stages_of,
)
from cpc_speech.configs.schema import Config
from cpc_speech.configs.sources import RECIPES, Source, recipe
from cpc_speech.configs.usage import TRAINING_COMMANDS
from cpc_speech.model.errors import InputError

log = logging.getLogger("cpc")


def merge(sources: list[Source]) -> Flat:
    """The settings that the user gave. Later sources win."""
    return {key: value for source in sources for key, value in source.settings.items() if is_setting(key)}


def check(given: Flat, base: Flat | None = None) -> Config:
    """Lay the given settings over the default recipe, or over another base."""
    config = validate({**(base or recipe("default")), "fp16": None, **given})
    if config.fp16 is None:
        return config
    precision = "fp16" if config.fp16 else "fp32"
    if given.get("precision", "auto") not in ("auto", precision):
        raise InputError(f"fp16={config.fp16} contradicts precision={config.precision}: set only one")
    return config.model_copy(update={"precision": precision})


def check_used_by_command(command: str, sources: list[Source]) -> None:
    """Refuse settings that a command would ignore. A file may serve several commands, and gets a warning."""
    for source in sources:
        foreign = [key for key in source.settings if is_setting(key) and not is_used_by(key, command)]
        if command == "train" and "checkpoint" in foreign and source.settings["checkpoint"]:
            raise InputError(
                "train takes no checkpoint: resume= continues a run, and init_from= starts from its weights"
            )
        if foreign and (source.name is None or source.name in RECIPES):
            raise InputError(f"{command} does not use {source.name or foreign[0]}")
        _warn_of_unused(command, source, foreign)


def check_used_by_stages(
    command: str | None,
    sources: list[Source],
    config: Config,
    resolve_again: Callable[[list[Source]], Config],
) -> None:
    """Refuse settings that no stage of this run would use, unless they say what holds anyway."""

    def is_idle(key: str) -> bool:
        # With no command, a key that other commands use too may be meant for them.
        may_be_for_others = not command and not set(commands_of(key)) <= set(TRAINING_COMMANDS)
        return key in neutral() and not is_used_in(key, config.stages_in_use) and not may_be_for_others

    actual = flatten(config.model_dump())
    for source in sources:
        idle = [key for key in source.chosen if is_idle(key) and (not command or is_used_by(key, command))]
        if source.name:
            _warn_of_unused(command or "training", source, idle)
        elif idle:
            rest = {key: value for key, value in source.settings.items() if key not in idle}
            others = [Source(None, rest, rest) if each is source else each for each in sources]
            without = flatten(resolve_again(others).model_dump())
            if changed := [key for key in idle if actual[key] != without[key]]:
                raise InputError(
                    f"{command or 'training'} does not use {changed[0]} here: it is for the stage "
                    f"{stages_of(changed[0])[0]}, and this run's stages are {', '.join(config.stages_in_use)}"
                )


def _warn_of_unused(user: str, source: Source, keys: list[str]) -> None:
    """Of those that the file changes: a saved config has every key."""

    def as_text(value: object) -> str:
        return str(value).lower().removesuffix(".0")

    defaults = neutral() | recipe("default")
    changed = [
        key
        for key in keys
        if key not in neutral()
        or as_text(source.settings[key]) not in map(as_text, (defaults[key], neutral()[key]))
    ]
    if changed and source.chosen:
        log.warning("%s does not use these settings of %s: %s", user, source.name, ", ".join(changed))
