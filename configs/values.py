"""Types of values that several settings share."""

import os
from typing import Annotated

from pydantic import AfterValidator, Field

from cpc_speech.configs.data import Text


def _absolute(reference: str) -> str:
    return os.path.abspath(os.path.expanduser(reference)) if ".py:" in reference else reference


ClassName = Annotated[str, Field(pattern=r".:\w+$"), AfterValidator(_absolute)]
ClassNames = ClassName | Annotated[list[ClassName], Field(min_length=1)] | None
Texts = Text | Annotated[list[Text], Field(min_length=1)] | None


def as_list(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []
