"""Settings for reading audio."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal

from platformdirs import user_cache_path
from pydantic import AfterValidator, Field, field_validator

from cpc_speech.model.settings import SAMPLE_RATE, Settings

Text = Annotated[str, Field(min_length=1)]
# Absolute, so that a stored config means the same from any working directory.
Location = Annotated[Text, AfterValidator(lambda path: os.path.abspath(os.path.expanduser(path)))]
Sources = Location | Annotated[list[Location], Field(min_length=1)] | None


class DataSettings(Settings):
    window: int = Field(20480, ge=1, le=20 * SAMPLE_RATE)
    """samples per training window, at 16 kHz"""
    speaker_pattern: Text | None = None
    """regular expression whose first group finds the speaker in a file's path"""
    speaker_column: Text | Annotated[int, Field(ge=1)] | None = None
    """the manifest's column of speakers, by name, or by number if it has no header"""
    time_unit: Literal["seconds", "milliseconds", "samples"] | None = None
    """of a manifest's start and end; None goes by their names and values"""
    first_channel: Literal[0, 1] | None = None
    """the number that a manifest gives to a file's first channel; None goes by its values"""
    decode_once: bool | None = None
    """keep decoded audio in cache_dir (115 MB per hour); None does so for compressed files, such as MP3"""
    demo_version: int = Field(1, ge=0, le=1)
    """of the demo corpus; runs of format 1 were trained on 0"""
    cache_dir: Location | None = None
    """for scans, decoded audio and the demo corpus; None is the user's cache folder"""

    @field_validator("speaker_pattern")
    @classmethod
    def _has_a_group(cls, pattern: str | None) -> str | None:
        try:
            if pattern and not re.compile(pattern).groups:
                raise ValueError("needs a group around the speaker, as in '([^/]+)_'")
        except re.error as error:
            raise ValueError(f"is not a regular expression ({error})") from None
        return pattern

    @property
    def cache(self) -> Path:
        return Path(self.cache_dir) if self.cache_dir else user_cache_path("cpc-speech")
