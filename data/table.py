"""The table of utterances that every source becomes."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from cpc_speech.data.decoded import Access, DecodedFile
from cpc_speech.data.wording import counted, first_few
from cpc_speech.model.audio import MIXED, read_audio
from cpc_speech.model.errors import InputError
from cpc_speech.model.migrations import legacy_digests
from cpc_speech.model.settings import SAMPLE_RATE

TEXT = np.dtypes.StringDType()
NO_ROWS = np.zeros(0, int)


def hash_texts(texts: Iterable[str]) -> np.ndarray:
    """One int64 per text, the same on every machine."""
    digests = bytearray()
    for text in texts:
        digests += hashlib.blake2b(text.encode(), digest_size=8).digest()
    return np.frombuffer(digests, "<i8")


def number_texts(texts: Iterable[str]) -> np.ndarray:
    """Number the distinct texts in order of appearance. Much faster than `np.unique` on text."""
    numbers: dict[str, int] = {}
    return np.fromiter((numbers.setdefault(text, len(numbers)) for text in texts), np.int64)


def join_labels(parts: Sequence[tuple[dict[str, np.ndarray], int]]) -> dict[str, np.ndarray]:
    """Join sets of columns, each given with its number of rows. What one lacks is left empty."""
    names = dict.fromkeys(name for columns, _ in parts for name in columns)
    return {
        name: np.concatenate([have[name] if name in have else np.zeros(rows, TEXT) for have, rows in parts])
        for name in names
    }


def rank_within(groups: np.ndarray) -> np.ndarray:
    """For each element, how many earlier elements are of its group."""
    order = np.argsort(groups, kind="stable")
    rank = np.empty(len(groups), np.int64)
    rank[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return rank


@dataclass(frozen=True)
class Table:
    """One array per column, so that workers share it and a million rows stay small."""

    id: np.ndarray
    file: np.ndarray
    start: np.ndarray  # in samples at the model's rate, like `end`
    end: np.ndarray
    speaker: np.ndarray  # "" where unknown
    recording: np.ndarray
    rate: np.ndarray  # of the file
    stamp: np.ndarray  # a hash of the file's path, size and modification time
    digest: np.ndarray  # a hash of all the file's bytes; equal for copies, whatever their names
    channel: np.ndarray = field(default_factory=NO_ROWS.copy)  # from 0, or MIXED
    access: np.ndarray = field(default_factory=NO_ROWS.copy)  # how the file can be read: an `Access`
    listed: np.ndarray = field(default_factory=NO_ROWS.copy)  # each utterance's row in `sheet`
    # The sources' other columns, at the rows `listed`. Subsets share them instead of copying.
    sheet: dict[str, np.ndarray] = field(default_factory=dict)
    speakers_from: tuple[str, ...] = ()
    cache: Path | None = None  # where compressed files are kept decoded

    def __post_init__(self) -> None:
        for name, default in {"channel": MIXED, "access": Access.EXACT, "listed": 0}.items():
            if not len(getattr(self, name)):
                object.__setattr__(self, name, np.full(len(self), default, np.int16))

    def __len__(self) -> int:
        return len(self.id)

    def __getitem__(self, rows: Any) -> Self:
        columns: dict[str, Any] = {name: getattr(self, name)[rows] for name in self._columns()}
        return replace(self, **columns)

    @classmethod
    def _columns(cls) -> list[str]:
        return [column.name for column in fields(cls) if column.type is np.ndarray]

    @classmethod
    def join(cls, tables: Sequence[Self]) -> Self:
        if len(tables) == 1:
            return tables[0]
        columns: dict[str, Any] = {
            name: np.concatenate([getattr(t, name) for t in tables]) for name in cls._columns()
        }
        columns["listed"] = np.arange(len(columns["id"]))
        sheet = join_labels([({name: t.labels(name) for name in t.sheet}, len(t)) for t in tables])
        speakers_from = tuple(dict.fromkeys(origin for t in tables for origin in t.speakers_from))
        return replace(tables[0], **columns, sheet=sheet, speakers_from=speakers_from)

    @property
    def label_names(self) -> list[str]:
        return list(self.sheet)

    def labels(self, column: str) -> np.ndarray:
        """Each utterance's text in a column of its source, "" where it has none. Transcripts are `text`."""
        if column in self.sheet:
            return self.sheet[column][self.listed]
        if column in ("speaker", "recording"):
            return getattr(self, column)
        names = ", ".join(dict.fromkeys(["speaker", "recording", *self.sheet]))
        raise InputError(f"the corpus has no column {column!r}. It has: {names}")

    @property
    def length(self) -> np.ndarray:
        return self.end - self.start

    @property
    def hours(self) -> float:
        return int(self.length.sum()) / SAMPLE_RATE / 3600

    @property
    def speakers(self) -> list[str]:
        return sorted(set(self.speaker) - {""})

    def read(self, row: int, offset: int = 0, samples: int | None = None) -> np.ndarray:
        """An utterance's audio from `offset` on, at most `samples` of it. A bad file raises `AudioError`."""
        start = int(self.start[row]) + offset
        end = int(self.end[row])
        if samples is not None:
            end = min(end, start + samples)
        if self.cache and self.access[row] != Access.EXACT:
            return self.decoded(row, self.cache).read(start, end)
        seek = bool(self.access[row] == Access.SEEKABLE)
        return read_audio(self.file[row], start, end, int(self.channel[row]), seek)

    def decoded(self, row: int, cache: Path) -> DecodedFile:
        return DecodedFile(cache, self.file[row], int(self.stamp[row]), int(self.channel[row]))

    def tracks(self) -> np.ndarray:
        """Equal for rows from the same channel of the same file."""
        return self.stamp + (self.channel - MIXED)

    def keys(self) -> np.ndarray:
        """Identify each utterance wherever the corpus lies and however it is listed."""
        # Large odd factors spread the fields over 64 bits, where the sum wraps around.
        channel = (self.channel.astype(np.int64) - MIXED) * 0x2545F4914F6CDD1D
        return self.digest + self.start * 0x1E3779B97F4A7C15 + self.end + channel

    def with_legacy_digests(self) -> Self:
        """The table whose keys and fingerprint are those that formats 1 and 2 stored."""
        return replace(self, digest=legacy_digests(self.file))

    def is_among(self, keys: np.ndarray) -> np.ndarray:
        """Which utterances a model's `seen` names. A model may have keys of any format, or a mixture."""
        if not len(keys):
            return np.zeros(len(self), bool)
        return np.isin(self.keys(), keys) | np.isin(self.with_legacy_digests().keys(), keys)

    def takes(self) -> np.ndarray:
        """Equal for rows of the same speech, as from VCTK's two microphones. Splits keep them together."""
        return hash_texts(name.removesuffix("_mic1").removesuffix("_mic2") for name in self.id)

    def fingerprint(self) -> str:
        """Equal for tables that give the same batches, even if the corpus has moved."""
        columns = (hash_texts(self.id), self.keys(), number_texts(self.speaker))
        return hashlib.sha256(np.stack(columns).tobytes()).hexdigest()

    def describe(self) -> str:
        amounts = {"h": self.hours, "min": 60 * self.hours, "s": 3600 * self.hours}
        unit = next((unit for unit, amount in amounts.items() if amount >= 1), "s")
        speakers = "no speaker labels"
        if names := self.speakers:
            speakers = f"{counted(len(names), 'speaker')} ({first_few([name[:16] for name in names])})"
        return f"{amounts[unit]:,.1f} {unit}, {speakers}, {counted(len(self), 'utterance')}"

    def describe_speakers(self) -> str:
        """Where the speakers came from, then up to three of them with a file of each."""
        names = self.speakers
        if not names:
            return "none found. A manifest's `speaker` column or data.speaker_pattern gives them"
        lines = [f"from {first_few(self.speakers_from, '; ')}"]
        if unknown := int((self.speaker == "").sum()):
            lines[0] += f" ({unknown:,} utterances have none)"
        for name in dict.fromkeys([names[0], names[len(names) // 2], names[-1]]):
            shown = name if len(name) <= 24 else f"{name[:21]}..."
            lines.append(f"  {shown!r} speaks in {self.file[(self.speaker == name).argmax()]}")
        return "\n".join(lines)
