"""Users' own classes, which a config names as FILE.py:Class or module:Class."""

import pkgutil
import runpy
from typing import TypeVar

from cpc_speech.model.errors import InputError

Base = TypeVar("Base")


def import_class(reference: str | None, base: type[Base]) -> type[Base] | None:
    if not reference:
        return None
    place, _, name = reference.rpartition(":")
    names = runpy.run_path(place) if place.endswith(".py") else _module(place)
    if not (isinstance(found := names.get(name), type) and issubclass(found, base)):
        raise InputError(f"{place} has no subclass of {base.__name__} called {name}")
    return found


def _module(name: str) -> dict[str, object]:
    try:
        return vars(pkgutil.resolve_name(f"{name}:"))
    except (ModuleNotFoundError, ValueError) as error:
        raise InputError(f"{name} cannot be imported: {error}") from None
