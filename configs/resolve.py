"""From the words after `with` to a checked config.

Values stay text until the schema, which knows each one's type, reads them. That is why
`fp16=false` is false, `2e-4` is a number and `job=2024_01` is a name.
"""

import difflib
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, reduce
from os import PathLike
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from cpc_speech.configs.schema import Config
from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import Settings

RECIPES = {path.stem: path for path in sorted(Path(__file__).parent.glob("[a-z]*.yaml"))}
# These define the task, the order of the data, or what "best" means.
FIXED_ON_RESUME = (
    "model.",
    "loss.",
    "finetune.",
    "label",
    "optim.muon",
    "seed",
    "batch_size",
    "data.window",
    "validation.best",
    "validation.windows",
)
MAX_YAML_BYTES, MAX_YAML_DEPTH, MAX_YAML_ALIASES = 1_000_000, 8, 10
Flat = dict[str, Any]  # by dotted key


def _walk(kind: type[Settings], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in kind.model_fields.items():
        yield prefix + name, field
        if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
            yield from _walk(field.annotation, f"{prefix}{name}.")


@cache
def fields() -> dict[str, FieldInfo]:
    """Every key and section of the schema."""
    return dict(_walk(Config))


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Flat:
    flat: Flat = {}
    for key, value in nested.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def nearest(word: str, choices: list[str]) -> str:
    same_name = [key for key in choices if key.rpartition(".")[2] == word.lower().rpartition(".")[2]]
    initials = [key for key in choices if "".join(part[0] for part in key.split("_")) == word]
    return difflib.get_close_matches(word.lower(), same_name or initials or choices, n=1, cutoff=0)[0]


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


def nest(flat: Flat) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        reduce(lambda inner, section: inner.setdefault(section, {}), sections, nested)[name] = value
    return nested


@cache
def recipe(name: str) -> Flat:
    """A recipe's values. It also switches off whatever only other recipes choose."""
    values = flatten(_validate(_recipe_files()[name]).model_dump())
    return {key: values[key] for given in _recipe_files().values() for key in given}


@cache
def _recipe_files() -> dict[str, Flat]:
    return {name: as_meant(_read_yaml(path)) for name, path in RECIPES.items()}


@cache
def finetuning() -> Flat:
    return _read_yaml(Path(__file__).with_name("_finetune.yaml"))


def read_file(word: str) -> Flat:
    """The settings of a recipe or a config file."""
    if word in RECIPES:
        return recipe(word)
    path = Path(word)
    if not path.is_file():
        if path.suffix:
            raise InputError(f"the config file {word} does not exist")
        raise InputError(f"{word!r} is not key=value, a config file or a recipe ({', '.join(RECIPES)})")
    content = as_meant(_read_yaml(path))
    if content.keys() >= {"resume", "start_epoch", "job", "fp16"}:  # a stored config: all of a run, afresh
        return as_stored(content)
    return content


def as_stored(stored: Flat) -> Flat:
    """A run's settings. Those that were added since it ran are neutral."""
    neutral = flatten(Config().model_dump())
    before = {key: neutral[key] for key in recipe("default")} | {"data.demo_version": 0}
    return before | stored | {"resume": None, "start_epoch": None}


def _read_yaml(path: Path) -> Flat:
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


def _as_meant(key: str, value: Any) -> Any:
    keys = [key for key, field in fields().items() if field.default_factory is None]
    if key not in keys:
        if inner := [name for name in keys if name.startswith(f"{key}.")]:
            raise InputError(f"{key} is a section: set its keys, such as {inner[0]}")
        raise InputError(f"there is no setting {key}. Did you mean {nearest(key, keys)}?")
    if isinstance(value, list | tuple):
        return [str(each) if isinstance(each, PathLike | int) else each for each in value]
    if isinstance(value, PathLike) or (
        key in ("checkpoint", "layer", "resume", "init_from") and type(value) is int
    ):
        return str(value)
    if not isinstance(value, str):
        return value
    annotation = fields()[key].annotation
    if value.lower() in ("none", "null", "~"):
        return None
    if value.lower() in _choices(annotation):
        return value.lower()
    if re.fullmatch(r"\d+(\.\d+)?[eE]\d\d?", value) and re.search(r"\bint\b", str(annotation)):
        return float(value)  # max_steps=1e5
    return value


def as_meant(settings: Flat) -> Flat:
    return {key: _as_meant(key, value) for key, value in settings.items()}


def read_words(words: Iterable[str]) -> Flat:
    """The settings that the user gave: recipes and files in order, then every `key=value`."""
    given: Flat = {}
    for word in sorted(words, key=lambda word: "=" in word):
        given |= as_meant(read_assignment(word)) if "=" in word else read_file(word)
    return given


def check(given: Flat, base: Flat | None = None) -> Config:
    """Lay the given settings over the default recipe, or over another base."""
    config = _validate({**(base or recipe("default")), "fp16": None, **given})
    if config.fp16 is None:
        return config
    precision = "fp16" if config.fp16 else "fp32"
    if given.get("precision", "auto") not in ("auto", precision):
        raise InputError(f"fp16={config.fp16} contradicts precision={config.precision}: set only one")
    return config.model_copy(update={"precision": precision})


def check_resumed(given: Flat, stored: Flat) -> Config:
    config = check(given, as_stored({key: value for key, value in stored.items() if key in fields()}))
    for key, value in flatten(config.model_dump()).items():
        if key.startswith(FIXED_ON_RESUME) and (before := stored.get(key, fields()[key].default)) != value:
            raise InputError(
                f"{key} cannot change from {before} to {value} in a resumed run. "
                "init_from= starts a new run from its weights"
            )
    return config


def _validate(flat: Flat) -> Config:
    try:
        return Config.model_validate(nest(flat))
    except ValidationError as error:
        faults = [(_key_at(fault["loc"]), fault["msg"]) for fault in error.errors()]
    key = faults[0][0]
    reasons = (
        re.sub(r"^(Value error,|Input|String|List) |, unable to parse.*", "", m)
        for k, m in faults
        if k == key
    )
    reason = " or ".join(dict.fromkeys(reasons)).replace(" or should be", " or")
    raise InputError(
        f"{key}={reprlib.repr(flat[key])} {reason}" if key in flat else f"{key}{'.' * bool(key)}{reason}"
    )


def _key_at(location: tuple[int | str, ...]) -> str:
    """The key or section of a fault, without the members of unions that pydantic appends."""
    keys = (".".join(map(str, location[:depth])) for depth in (2, 1))
    return next((key for key in keys if key in fields()), "")
