"""The table of utterances that every source becomes."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from cpc_speech.model.audio import read_audio
from cpc_speech.model.settings import SAMPLE_RATE

TEXT = np.dtypes.StringDType()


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
    stamp: np.ndarray  # of the file where it lies; changes when that is touched
    digest: np.ndarray  # of the file's content; equal for copies

    def __len__(self) -> int:
        return len(self.id)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(*(getattr(self, column.name)[rows] for column in fields(self)))

    @classmethod
    def join(cls, tables: Sequence[Self]) -> Self:
        if len(tables) == 1:
            return tables[0]
        return cls(*(np.concatenate([getattr(t, column.name) for t in tables]) for column in fields(cls)))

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
        start, end = int(self.start[row]) + offset, int(self.end[row])
        return read_audio(self.file[row], start, end if samples is None else min(end, start + samples))

    def keys(self) -> np.ndarray:
        """Identify each utterance wherever the corpus lies and however it is listed."""
        return self.digest + self.start * 0x1E3779B97F4A7C15 + self.end  # wraps around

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
        names = self.speakers
        examples = ", ".join(name[:16] for name in names[:4]) + (", ..." if len(names) > 4 else "")
        voices = (
            f"{len(names):,} speaker{'s' * (len(names) > 1)} ({examples})" if names else "no speaker labels"
        )
        return f"{amounts[unit]:,.1f} {unit}, {voices}, {len(self):,} utterance{'s' * (len(self) > 1)}"
