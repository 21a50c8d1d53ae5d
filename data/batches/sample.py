"""A fixed handful of windows, held in memory for validation and calibration."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cpc_speech.data.batches.loader import WindowReader, stack_annotations
from cpc_speech.data.batches.plan import BatchPlan, WindowShape
from cpc_speech.model.errors import InputError
from cpc_speech.model.objectives.base import Inputs
from cpc_speech.model.settings import FRAME

BATCH_SIZE = 8  # windows that are scored together, and so give one another negatives
FRAMES_PER_WINDOW = 16


@dataclass(frozen=True)
class Sample:
    batches: list[Inputs]
    speakers: np.ndarray  # the name of each window's
    problems: dict[str, str]  # of the bad files, which are left out

    @property
    def clips(self) -> list[Tensor]:
        """Each window without its padding."""
        return [
            audio[:length]
            for batch in self.batches
            for audio, length in zip(batch.audio, batch.lengths, strict=True)
        ]

    @property
    def samples(self) -> int:
        return sum(batch.audio.numel() for batch in self.batches)

    def frames(self, features: Callable[[Tensor], Tensor]) -> np.ndarray:
        """Evenly spaced frames of each window, none of them padding: `[windows, frames, dim]`."""
        picked = []
        for batch in self.batches:
            counts = batch.lengths[:, None] // FRAME
            times = (2 * torch.arange(FRAMES_PER_WINDOW) + 1) * counts // (2 * FRAMES_PER_WINDOW)
            rows = torch.arange(len(times))[:, None]
            picked.append(features(batch.audio).cpu()[rows, times].float())
        return torch.cat(picked).numpy()


def _fixed_plan(reader: WindowReader, shape: WindowShape, batch_size: int) -> BatchPlan:
    sizes = dict.fromkeys(shape.windows_per_bucket(reader.length), batch_size)
    return BatchPlan(reader.table, shape, sizes, together=1, seed=0)


def _joined(windows: list[Inputs]) -> Inputs:
    """Batches of one window each, as one batch."""
    columns = zip(*windows, strict=True)
    return Inputs._make(None if column[0] is None else _stacked(column) for column in columns)


def _stacked(column: tuple[Tensor, ...]) -> Tensor:
    return torch.cat(column) if column[0].ndim == 1 else stack_annotations([each[0] for each in column])


def sample_windows(
    readers: list[WindowReader],
    shape: WindowShape,
    count: int,
    by_speaker: bool = False,
    batch_size: int = BATCH_SIZE,
) -> Sample:
    """Up to `count` windows from each reader, always the same ones."""
    by_length: dict[int, list[tuple[Inputs, str]]] = {}
    problems: dict[str, str] = {}
    for reader in readers:
        plan = _fixed_plan(reader, shape, batch_size=1)
        chosen = [plan[number] for number in range(min(count, plan.batches_per_epoch))]
        if by_speaker:
            chosen.sort(key=lambda window: window.speakers[0])
        for window in chosen:
            loaded = reader[window]
            problems |= loaded.problems
            if not loaded.problems:
                speaker = reader.table.speaker[window.rows[0]]
                by_length.setdefault(window.samples, []).append((loaded.batch, speaker))
    if not by_length:
        file, reason = problems.popitem()
        raise InputError(f"no window of audio could be read: {file}: {reason}")

    batches = []
    speakers = []
    for length in sorted(by_length, reverse=True):
        windows = [window for window, _ in by_length[length]]
        speakers += [speaker for _, speaker in by_length[length]]
        batches += [_joined(windows[at : at + batch_size]) for at in range(0, len(windows), batch_size)]
    return Sample(batches, np.array(speakers), problems)


def draw_batches(
    reader: WindowReader, shape: WindowShape, count: int, batch_size: int = 32
) -> Iterator[Inputs]:
    """About `count` windows, or one epoch if that is less, always the same ones. They are not kept."""
    plan = _fixed_plan(reader, shape, batch_size)
    for number in range(min(math.ceil(count / batch_size), plan.batches_per_epoch)):
        yield reader[plan[number]].batch
