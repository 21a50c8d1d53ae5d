"""What a source says about its utterances, before their audio has been looked at."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np

from cpc_speech.data.table import TEXT, join_labels
from cpc_speech.model.errors import InputError

ROWS_PER_BLOCK = 4096
Columns = dict[str, np.ndarray]
Place = Callable[[int], str]  # where a row stands in its file, for messages


class NotAManifest(InputError):
    """The file lists no audio, as opposed to listing it wrongly."""


@dataclass
class Times:
    start: np.ndarray
    end: np.ndarray  # infinite for the end of the file
    unit: str | None = "seconds"  # None where the source does not say
    names: str = "start and end"  # of the columns, for messages
    duration: np.ndarray | None = None  # in seconds; listed beside start and end, it shows their unit
    is_speechbrain: bool = False  # which counts in samples, and writes 0 to 0 for a whole file


@dataclass
class Listing:
    """One array per column. Text that is absent or empty is taken from the file's path."""

    file: np.ndarray
    given: Columns = field(default_factory=dict)  # any of id, speaker, recording and channel
    times: Times | None = None
    labels: Columns = field(default_factory=dict)
    speakers_from: list[str] = field(default_factory=list)
    first_channel: int | None = None  # where the format settles it
    root: Path | None = None  # the folder that speakers' folders lie in, if that is known
    has_table: bool = False  # whether settings that name a column apply to it
    speaker_from_table: np.ndarray | None = None  # in a folder, the rows that lie under a table of speakers
    passed_over: Counter[str] = field(default_factory=Counter)  # other files, by suffix


def as_text(values: Sequence[str]) -> np.ndarray:
    try:
        return np.array(values, TEXT)
    except UnicodeEncodeError as error:
        raise InputError(f"the name {error.object!a} is not UTF-8: change it") from None


def columns_of_rows(rows: Iterable[Sequence[str]], width: int) -> list[np.ndarray]:
    """A block at a time, so that the rows never all exist as objects."""
    rows = iter(rows)
    parts = [[as_text([])] for _ in range(width)]
    while block := list(islice(rows, ROWS_PER_BLOCK)):
        for part, values in zip(parts, zip(*block, strict=True), strict=True):
            part.append(np.strings.strip(as_text(values)))
    return [np.concatenate(parts.pop(0)) for _ in range(width)]


def columns_of_records(records: Iterable[Mapping[str, str]]) -> Columns:
    """The same for records, which need not all have the same fields."""
    records = iter(records)
    parts = []
    while block := list(islice(records, ROWS_PER_BLOCK)):
        names = dict.fromkeys(name for record in block for name in record)
        columns = {name: as_text([record.get(name, "") for record in block]) for name in names}
        parts.append((columns, len(block)))
    return join_labels(parts)
