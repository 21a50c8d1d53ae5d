"""The schema's keys by their dotted names, and the facts that stand with each."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

from pydantic.fields import FieldInfo

from cpc_speech.configs.schema import Config
from cpc_speech.model.settings import Fact, InStages, Settings, UsedBy

Flat = dict[str, Any]  # settings by dotted key


def _walk(kind: type[Settings], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in kind.model_fields.items():
        yield prefix + name, field
        if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
            yield from _walk(field.annotation, f"{prefix}{name}.")


@cache
def fields() -> dict[str, FieldInfo]:
    """Every key and section of the schema."""
    return dict(_walk(Config))


@cache
def neutral() -> Flat:
    """Every key, with the schema's own default."""
    return {key: field.default for key, field in fields().items() if not field.default_factory}


def is_custom(key: str) -> bool:
    """A user's class declares it, and checks it when training begins."""
    return key.startswith("custom.")


def is_setting(key: str) -> bool:
    return key in neutral() or is_custom(key)


def _facts(key: str) -> list[Any]:
    """The key's own, then its section's."""
    section = key.partition(".")[0]
    return [*fields()[section if is_custom(key) else key].metadata, *fields()[section].metadata]


def has_fact(key: str, fact: Fact) -> bool:
    return key in fields() and fact in _facts(key)


def commands_of(key: str) -> tuple[str, ...]:
    """None at all means every command."""
    return next((fact.commands for fact in _facts(key) if isinstance(fact, UsedBy)), ())


def stages_of(key: str) -> tuple[str, ...]:
    """None at all means every stage."""
    return next((fact.stages for fact in _facts(key) if isinstance(fact, InStages)), ())


def is_used_by(key: str, command: str) -> bool:
    return not commands_of(key) or command in commands_of(key)


def is_used_in(key: str, stages: Iterable[str]) -> bool:
    return not stages_of(key) or any(stage in stages_of(key) for stage in stages)


def sections_of(command: str) -> set[str]:
    """The top-level names under which the command uses any key."""
    return {key.partition(".")[0] for key in fields() if is_used_by(key, command)}


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Flat:
    flat: Flat = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def nest(flat: Flat) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        inner = nested
        for section in sections:
            inner = inner.setdefault(section, {})
        inner[name] = value
    return nested


def nearest(word: str, choices: list[str]) -> str:
    """What a misspelt word most likely stands for."""
    last_part = word.lower().rpartition(".")[2]
    same_name = [key for key in choices if key.rpartition(".")[2] == last_part]
    initials = [key for key in choices if "".join(part[0] for part in key.split("_")) == word]
    return difflib.get_close_matches(word.lower(), same_name or initials or choices, n=1, cutoff=0)[0]
