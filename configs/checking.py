"""From settings to a checked config, with one plain line for the first fault."""

import re
import reprlib

from pydantic import ValidationError

from cpc_speech.configs.keys import Flat, fields, nest
from cpc_speech.configs.schema import Config
from cpc_speech.model.errors import InputError

PYDANTICS_PADDING = re.compile(r"^(Value error,|Input|String|List) |, unable to parse.*")


def validate(settings: Flat) -> Config:
    try:
        return Config.model_validate(nest(settings))
    except ValidationError as error:
        faults = [(_key_at(fault["loc"]), fault["msg"]) for fault in error.errors()]
    key = faults[0][0]
    reasons = [reason_of(message) for place, message in faults if place == key]
    reason = " or ".join(dict.fromkeys(reasons)).replace(" or should be", " or")
    if key in settings:
        raise InputError(f"{key}={reprlib.repr(settings[key])} {reason}")
    raise InputError(f"{key}.{reason}" if key else reason)  # a section's message begins with its key


def reason_of(message: str) -> str:
    """Pydantic's message, as it reads after a key and its value."""
    return PYDANTICS_PADDING.sub("", message)


def _key_at(location: tuple[int | str, ...]) -> str:
    """The key or section of a fault, without the members of unions that pydantic appends."""
    keys = (".".join(map(str, location[:depth])) for depth in (2, 1))
    return next((key for key in keys if key in fields()), "")
