"""From text to settings: YAML files and `key=value`.

Values stay text until the schema, which knows each one's type, reads them. That is why
`fp16=false` is false, `2e-4` is a number and `job=2024_01` is a name.
"""

import re
from collections import Counter
from os import PathLike
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml

from cpc_speech.configs.keys import Flat, fields, flatten, is_custom, nearest, neutral
from cpc_speech.model.errors import InputError
from cpc_speech.model.migrations import rename_settings

MAX_YAML_BYTES = 1_000_000
MAX_YAML_DEPTH = 8
MAX_YAML_ALIASES = 10
NAMES_THAT_MAY_BE_NUMBERS = ("checkpoint", "layer", "resume", "init_from", "teacher")


class _TextLoader(yaml.BaseLoader):
    """Reads every value as text, and refuses a key that is given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = Counter(str(key.value) for key, _ in node.value)
        if twice := [key for key, count in keys.items() if count > 1]:
            raise yaml.YAMLError(f"{twice[0]} is given twice")
        return super().construct_mapping(node, deep)


def _parse_yaml(text: str | bytes, source: str) -> Any:
    depth = aliases = 0
    try:
        for event in yaml.parse(text, _TextLoader):  # before anything is built or expanded
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            aliases += isinstance(event, yaml.AliasEvent)
            if depth > MAX_YAML_DEPTH:
                raise InputError(f"{source} is nested more than {MAX_YAML_DEPTH} deep")
            if aliases > MAX_YAML_ALIASES:
                raise InputError(f"{source} has more than {MAX_YAML_ALIASES} aliases")
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{source}{line} is not valid YAML: {error.problem}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{source} is not valid YAML: {str(error).splitlines()[0]}") from None


def read_yaml(path: Path) -> Flat:
    if path.stat().st_size > MAX_YAML_BYTES:
        raise InputError(f"{path} is too large for a config file, whose limit is {MAX_YAML_BYTES:,} bytes")
    content = _parse_yaml(path.read_bytes(), str(path))
    if not content or not isinstance(content, dict):
        raise InputError(f"{path} holds no settings: expected lines of `key: value`")
    return flatten(content)


def read_assignment(word: str) -> Flat:
    key, _, text = (part.strip() for part in word.partition("="))
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return {key: text[1:-1]}
    if text[:1] + text[-1:] in ("[]", "{}"):
        return flatten({key: _parse_yaml(text, key)})
    if not text:  # most often an unset shell variable, which must not select a default
        raise InputError(f"{key} has no value. To unset it, write {key}=None")
    return {key: text}


def _choices(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in _choices(inner)]


def _check_key(key: str) -> None:
    if key in neutral() or (is_custom(key) and key.count(".") == 1):
        return
    if key.partition(".")[0] == "custom":
        raise InputError(f"{key} is not of the form custom.KEY")
    if inner := [name for name in neutral() if name.startswith(f"{key}.")]:
        raise InputError(f"{key} is a section: set its keys, such as {inner[0]}")
    raise InputError(f"there is no setting {key}. Did you mean {nearest(key, list(neutral()))}?")


def _normalise_value(key: str, value: Any) -> Any:
    if isinstance(value, list | tuple) and not is_custom(key):
        return [str(each) if isinstance(each, PathLike | int) else each for each in value]
    if isinstance(value, PathLike) or (key in NAMES_THAT_MAY_BE_NUMBERS and type(value) is int):
        return str(value)
    if not isinstance(value, str):
        return value
    if value.lower() in ("none", "null", "~"):
        return None
    annotation = None if is_custom(key) else fields()[key].annotation
    if value.lower() in _choices(annotation):
        return value.lower()
    if re.fullmatch(r"\d+(\.\d+)?[eE]\d\d?", value) and re.search(r"\bint\b", str(annotation)):
        return float(value)  # max_steps=1e5
    return value


def normalise(settings: Flat) -> Flat:
    """Refuse unknown keys, and spell keys and values as the schema does."""
    settings = rename_settings(settings)
    for key in settings:
        _check_key(key)
    return {key: _normalise_value(key, value) for key, value in settings.items()}
