"""Where settings come from: recipes, config files, a stored run's config, and `key=value`."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cpc_speech.configs.checking import validate
from cpc_speech.configs.keys import Flat, flatten, neutral
from cpc_speech.configs.parsing import normalise, read_assignment, read_yaml
from cpc_speech.model.errors import InputError
from cpc_speech.model.migrations import upgrade_config

RECIPES = {path.stem: path for path in sorted(Path(__file__).parent.glob("[a-z]*.yaml"))}
KEYS_OF_EVERY_RUN = {"resume", "start_epoch", "job", "fp16"}


class Source(NamedTuple):
    name: str | None  # of a recipe or a file; None for `key=value`
    settings: Flat  # with those of whatever it extends
    chosen: Flat  # those that the user wrote for this run, which it therefore ought to use


def assignments(settings: Flat) -> Source:
    normalised = normalise(settings)
    return Source(None, normalised, normalised)


def read_words(words: Iterable[str]) -> list[Source]:
    """What follows `with`: recipes and files in order, then every `key=value`."""
    sources = []
    assigned: Flat = {}
    for word in words:
        if "=" in word:
            assigned |= read_assignment(word)
        else:
            sources.append(read_source(word))
    return [*sources, assignments(assigned)]


def read_source(word: str) -> Source:
    """A recipe or a config file."""
    if word in RECIPES:
        return Source(word, recipe(word), {})
    path = Path(word)
    if not path.is_file():
        if path.suffix:
            raise InputError(f"the config file {word} does not exist")
        raise InputError(f"{word!r} is not key=value, a config file or a recipe ({', '.join(RECIPES)})")
    return _read_file(path, extended_by=())


def _read_file(path: Path, extended_by: tuple[Path, ...]) -> Source:
    content = read_yaml(path)
    if content.keys() >= KEYS_OF_EVERY_RUN:
        stored = normalise(upgrade_config(content))
        is_of_a_run = "port" not in stored  # save_config writes the settings of every command
        return Source(str(path), stored_settings(_for_any_log_dir(stored) if is_of_a_run else stored), {})
    parent = content.pop("extends", None)
    own = normalise(content)
    inherited = {} if parent is None else _read_parent(parent, (*extended_by, path.resolve()))
    return Source(str(path), inherited | own, own)


def _for_any_log_dir(stored: Flat) -> Flat:
    """A rerun goes into its caller's `log_dir`, but the runs that it names by id are in its author's."""
    settings = dict(stored)
    log_dir = settings.pop("log_dir", "logs")
    for key in ("init_from", "checkpoint", "teacher"):
        if str(settings.get(key)).isdigit():
            settings[key] = str(Path(log_dir, settings[key]))
    return settings


def _read_parent(name: object, children: tuple[Path, ...]) -> Flat:
    """What `extends: NAME` stands for. Another file is found from the folder of the one that names it."""
    if name == "neutral":
        return _without_any_recipe()
    if isinstance(name, str) and name in RECIPES:
        return recipe(name)
    path = children[-1].parent / str(name)
    if not path.is_file():
        raise InputError(
            f"{children[-1]} extends {name}, which is not a file, neutral or one of {', '.join(RECIPES)}"
        )
    if path.resolve() in children:
        raise InputError(f"{path} extends itself")
    return _read_file(path, children).settings


@cache
def _without_any_recipe() -> Flat:
    """The schema's default for each key that a recipe chooses. The others, such as corpus, are left alone."""
    chosen = {key for path in RECIPES.values() for key in read_yaml(path)}
    return {key: value for key, value in neutral().items() if key in chosen}


@cache
def recipe(name: str) -> Flat:
    settings = _read_file(RECIPES[name], extended_by=()).settings
    typed = flatten(validate(settings).model_dump())
    return {key: typed[key] for key in settings}


@cache
def finetuning() -> Flat:
    return read_yaml(Path(__file__).with_name("_finetune.yaml"))


def stored_settings(stored: Flat) -> Flat:
    """A run's settings, to start it afresh. Those that were added since it ran are neutral."""
    return _without_any_recipe() | stored | {"resume": None, "start_epoch": None}
