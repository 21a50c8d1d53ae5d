"""A user's own settings. Their class declares them, with defaults, as its attribute `custom`."""

from collections.abc import Mapping
from typing import Any, TypeVar

from cpc_speech.model.settings import Settings

Class = TypeVar("Class", bound=type)


def custom_of(owner: object) -> dict[str, Any]:
    """Of a class or an instance, as plain values."""
    settings = getattr(owner, "custom", None)
    return settings.model_dump(mode="json") if isinstance(settings, Settings) else {}


def with_custom(kind: Class, values: Mapping[str, Any]) -> Class:
    """The class with those of the values that it declares. They are there before its `__init__` runs."""
    declared = custom_of(kind)
    if not declared:
        return kind
    defaults = kind.custom  # type: ignore[attr-defined]
    settings = type(defaults).model_validate(
        declared | {key: values[key] for key in declared if key in values}
    )
    if settings == defaults:
        return kind
    return type(kind.__name__, (kind,), {"custom": settings, "__module__": kind.__module__})  # type: ignore[return-value]
