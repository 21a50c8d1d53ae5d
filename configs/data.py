"""Settings for reading audio."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal, Self

from platformdirs import user_cache_path
from pydantic import AfterValidator, Field, field_validator

from cpc_speech.configs.usage import FOR_ALL, FOR_TRAINING
from cpc_speech.model.settings import SAMPLE_RATE, Fact, Settings


def is_suffix(text: str) -> bool:
    """`.txt` and `.mb.cleaned` are suffixes, and `./text` is a path."""
    return re.fullmatch(r"\.[^./\\][^/\\]*", text) is not None


def _absolute(path: str) -> str:
    """So that a stored config means the same from any working directory."""
    return os.path.abspath(os.path.expanduser(path))


Text = Annotated[str, Field(min_length=1)]
Location = Annotated[Text, AfterValidator(_absolute)]
Sources = Location | Annotated[list[Location], Field(min_length=1)] | None
FileOrSuffix = Annotated[Text, AfterValidator(lambda text: text if is_suffix(text) else _absolute(text))]
Column = Text | Annotated[int, Field(ge=1)]


class DataSettings(Settings):
    window: Annotated[int, FOR_TRAINING, Fact.FIXED, Fact.TASK] = Field(20480, ge=1, le=20 * SAMPLE_RATE)
    """samples per training window, at 16 kHz"""
    speaker_pattern: Text | None = None
    """regular expression whose first group finds the speaker in a file's path"""
    speaker_column: Column | None = None
    """the manifest's column of speakers, by name, or by number from 1 if it has no header"""
    transcripts: FileOrSuffix | Annotated[list[FileOrSuffix], Field(min_length=1)] | None = None
    """a file of ids and transcripts, or the suffix (.txt) of a transcript beside each recording; or a list"""
    text_column: Column | Annotated[list[Column], Field(min_length=1)] | None = None
    """the column of transcripts, by name, or by number from 1 if its table has no header; or a list"""
    time_unit: Literal["seconds", "milliseconds", "samples"] | None = None
    """the unit of a manifest's start and end times; None goes by the columns' names and the audio"""
    first_channel: Literal[0, 1] | None = None
    """the number that a manifest gives to a file's first channel; None goes by the numbers listed"""
    decode_once: bool | None = None
    """keep decoded audio in cache_dir (115 MB per hour); None does so for compressed files, such as MP3"""
    demo_version: Annotated[int, Fact.HIDDEN] = Field(1, ge=0, le=1)
    """the version of the synthetic demo corpus, which a resumed run keeps"""
    cache_dir: Annotated[Location | None, FOR_ALL] = None
    """the folder for scans, decoded audio, teachers' frames and the demo corpus; None is the user's cache"""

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
    def transcript_sources(self) -> list[str]:
        return [self.transcripts] if isinstance(self.transcripts, str) else self.transcripts or []

    @property
    def has_transcript_list(self) -> bool:
        return not all(map(is_suffix, self.transcript_sources))

    @property
    def text_columns(self) -> list[str]:
        columns = self.text_column if isinstance(self.text_column, list) else [self.text_column]
        return [str(column) for column in columns if column is not None]

    def for_noise(self) -> Self:
        """Without the settings that describe the speech corpus's layout."""
        layout = (
            "speaker_pattern",
            "speaker_column",
            "transcripts",
            "text_column",
            "time_unit",
            "first_channel",
        )
        return self.model_copy(update=dict.fromkeys(layout))

    @property
    def cache(self) -> Path:
        return Path(self.cache_dir) if self.cache_dir else user_cache_path("cpc-speech")
