"""The one resolver of settings, for the command line, `ex.run` and `load_config`.

The given settings are laid over the default recipe, over those of the model that a run starts from,
or over those of the run that it resumes.
"""

from typing import Any, NamedTuple

from cpc_speech.configs.keys import Flat, flatten, has_fact, is_setting, neutral
from cpc_speech.configs.resolve import check, check_used_by_command, check_used_by_stages, merge
from cpc_speech.configs.schema import Config
from cpc_speech.configs.sources import Source, assignments, finetuning, read_words, recipe, stored_settings
from cpc_speech.configs.usage import TRAINING_COMMANDS
from cpc_speech.model.errors import InputError
from cpc_speech.model.migrations import upgrade_config
from cpc_speech.model.settings import Fact
from cpc_speech.tracking.records import RunRecord, find_parent, locate

SECTION_OF_PART = {"cpc": "model", "student": "student", "voice": "voice"}


class Resolved(NamedTuple):
    config: Config
    parent: RunRecord | None = None  # the run that this one continues


def load_config(*words: str, **settings: Any) -> Config:
    """From what follows `with` on the command line, then keywords. A section's keyword takes a dict."""
    return resolve(None, [*read_words(words), assignments(flatten(settings))]).config


def resolve(command: str | None, sources: list[Source], base: Flat | None = None) -> Resolved:
    """`base` is the default recipe unless a user's experiment adds to it. With no command, any may follow."""
    base = base or recipe("default")
    if command:
        check_used_by_command(command, sources)
    if command and command not in TRAINING_COMMANDS:
        return Resolved(check(merge(sources), base))

    resolved = _resolve_training(merge(sources), base)
    if command == "finetune" and not resolved.config.label:
        raise InputError("set label to a column of the corpus: label=text is its transcripts")
    if command == "train" and resolved.parent and resolved.parent.config.get("label"):
        raise InputError(f"run {resolved.parent.folder.name} is a fine-tuning run: resume it with finetune")
    if command == "train":  # a file that also serves other commands may have set it
        resolved = resolved._replace(config=resolved.config.model_copy(update={"label": None}))
    check_used_by_stages(
        command, sources, resolved.config, lambda rest: _resolve_training(merge(rest), base).config
    )
    return resolved


def _resolve_training(given: Flat, base: Flat) -> Resolved:
    if given.get("label"):
        base = base | finetuning()
    config = check(given, base)
    parent = find_parent(config.resume, config.job, config.log_dir)
    if parent:
        if config.resume and parent.folder != locate(config.resume, config.log_dir):
            given = given | {"start_epoch": None}  # a requeued job has gone back to that epoch already
        return Resolved(_resumed(given, parent), parent)
    if config.frozen_source:  # its frames are computed once, from the audio as it is
        return Resolved(check(given, base | {"augment.speed": 0, "finetune.frozen": True}))
    return Resolved(_started_from_model(given, base, config) if config.start else config)


def _resumed(given: Flat, parent: RunRecord) -> Config:
    known = {key: value for key, value in upgrade_config(flatten(parent.config)).items() if is_setting(key)}
    stored = stored_settings(known) | {"log_dir": str(parent.folder.parent)}
    before = flatten(check({}, stored).model_dump())
    config = check(given, stored)
    for key, value in flatten(config.model_dump()).items():
        if has_fact(key, Fact.FIXED) and value != before[key]:
            raise InputError(
                f"{key} cannot change from {before[key]} to {value} in a resumed run. "
                "init_from= starts a new run from its weights"
            )
    return config


def _started_from_model(given: Flat, base: Flat, config: Config) -> Config:
    from cpc_speech.model.storage import read_description  # imports torch

    assert config.start
    description = read_description(locate(config.start, config.log_dir))
    parts = description["parts"]
    if "source" in parts:
        raise InputError(f"{config.start} is only a head on a frozen source: no run can start from it")
    inherited = {key: value for key, value in neutral().items() if has_fact(key, Fact.INHERITED)}
    inherited |= {key: value for key, value in description["recipe"].items() if key in inherited}
    for part, each in parts.items():
        if each["settings"].get("embedding_dim") != 0:  # a voice with no encoder has nothing to train on
            inherited |= flatten(each["settings"], f"{SECTION_OF_PART[part]}.")
        inherited |= flatten(each.get("custom", {}), "custom.")
    if description["head"]:
        inherited |= {f"finetune.{key}": description["head"]["settings"][key] for key in ("layers", "width")}

    trained = [part for part in parts if part != "voice"]
    if not trained or trained[-1] != "student":
        return check(given, base | inherited)
    # The student is its own first teacher, so it needs no CPC.
    inherited["stages"] = ["student", "voice"] if "voice" in inherited["stages"] else ["student"]
    config = check(given, base | inherited)
    if "student" in config.stages:
        config = config.model_copy(update={"stages": [stage for stage in config.stages if stage != "cpc"]})
    return config
