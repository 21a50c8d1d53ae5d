"""Users' own classes, which a config names as FILE.py:Class or module:Class."""

import pkgutil
import runpy
from typing import TypeVar

from cpc_speech.configs.values import as_list
from cpc_speech.model.errors import InputError

Base = TypeVar("Base")


def import_classes(references: str | list[str] | None, base: type[Base]) -> list[type[Base]]:
    return [_import_class(reference, base) for reference in as_list(references)]


def _import_class(reference: str, base: type[Base]) -> type[Base]:
    place, _, name = reference.rpartition(":")
    names = runpy.run_path(place) if place.endswith(".py") else _names_in_module(place)
    found = names.get(name)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{place} has no subclass of {base.__name__} called {name}")
    return found


def _names_in_module(name: str) -> dict[str, object]:
    try:
        return vars(pkgutil.resolve_name(f"{name}:"))
    except (ModuleNotFoundError, ValueError) as error:
        raise InputError(f"{name} cannot be imported: {error}") from None
