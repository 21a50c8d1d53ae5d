"""A fixed handful of windows, held in memory for validation and calibration."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cpc_speech.data.loader import Batch, WindowReader
from cpc_speech.data.plan import BatchPlan, WindowShape
from cpc_speech.data.table import Table
from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import FRAME

BATCH = 8  # windows that are scored together, and so give one another negatives
FRAMES_PER_WINDOW = 16


@dataclass(frozen=True)
class Sample:
    """Windows held in memory, in batches of audio, lengths and speaker numbers."""

    batches: list[tuple[Tensor, Tensor, Tensor]]
    speakers: np.ndarray  # of each window
    files: dict[str, str]  # the bad ones, which are left out

    @property
    def audio(self) -> list[Tensor]:
        return [
            row[:length]
            for audio, lengths, _ in self.batches
            for row, length in zip(audio, lengths, strict=True)
        ]

    def frames(self, features: Callable[[Tensor], Tensor]) -> np.ndarray:
        """Evenly spaced frames of each window, none of them padding: `[windows, frames, dim]`."""
        picked = []
        for audio, lengths, _ in self.batches:
            output, frames = features(audio), lengths[:, None] // FRAME
            times = (2 * torch.arange(FRAMES_PER_WINDOW) + 1) * frames // (2 * FRAMES_PER_WINDOW)
            picked.append(output.cpu()[torch.arange(len(audio))[:, None], times].float())
        return torch.cat(picked).numpy()


def sample_windows(
    tables: list[Table], shape: WindowShape, count: int, by_speaker: bool = False, together: int = BATCH
) -> Sample:
    """Up to `count` windows of each table, always the same ones."""
    windows = []
    problems: dict[str, str] = {}
    for table in tables:
        plan = BatchPlan(table, shape, dict.fromkeys(shape.windows_per_bucket(table.length), 1), 1, seed=0)
        reader = WindowReader(table)
        chosen = [plan[number] for number in range(min(count, plan.batches_per_epoch))]
        for window in sorted(chosen, key=lambda w: w.speakers[0] if by_speaker else 0):
            batch = reader[window]
            problems |= batch.problems
            if not batch.problems:
                windows.append((batch, table.speaker[window.rows[0]]))
    if not windows:
        raise InputError("no window of audio could be read: {}: {}".format(*problems.popitem()))

    batches: list[tuple[Tensor, Tensor, Tensor]] = []
    speakers = []
    for size in sorted({batch.audio.shape[1] for batch, _ in windows}, reverse=True):
        alike = [window for window in windows if window[0].audio.shape[1] == size]
        speakers += [speaker for _, speaker in alike]
        audio, lengths, numbers = (torch.cat([batch[column] for batch, _ in alike]) for column in range(3))  # type: ignore[misc]
        batches += zip(audio.split(together), lengths.split(together), numbers.split(together), strict=True)
    return Sample(batches, np.array(speakers), problems)


def draw_batches(reader: WindowReader, shape: WindowShape, count: int, size: int = 32) -> Iterator[Batch]:
    """About `count` windows, or one epoch if that is less, always the same ones."""
    plan = BatchPlan(
        reader.table, shape, dict.fromkeys(shape.windows_per_bucket(reader.length), size), 1, seed=0
    )
    return (reader[plan[number]] for number in range(min(-(-count // size), plan.batches_per_epoch)))
