"""The seam between a loss and the trainer: a module from a batch to named totals."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..cpc import CPC
from ..settings import LossSettings

# Sums beside their counts. They add up over batches and ranks, and are divided once.
Totals = dict[str, Tensor]
# Batches of training audio, the same on every rank, from a number of windows and their length.
Sampler = Callable[[int, int], Iterator[Tensor]]


class Inputs(NamedTuple):
    audio: Tensor  # [windows, samples], zero past each length
    lengths: Tensor
    speakers: Tensor  # a number per window, equal for one speaker
    augmented: Tensor | None = None  # the same windows with effects, if any are set
    labels: Tensor | None = None  # [windows, symbols] in fine-tuning, padded with -1


def total(summed: Tensor, count: Tensor) -> Tensor:
    """One entry of `Totals`. A vector of sums gives one numbered metric per element."""
    return torch.stack([summed.float(), count.float()])


def mean(entry: Tensor) -> Tensor:
    return entry[0] / entry[1].detach().clamp(min=1)


def add_up(parts: list[Totals]) -> Totals:
    names = {name: None for part in parts for name in part}
    return {name: torch.stack([part[name] for part in parts if name in part]).sum(0) for name in names}


def as_metrics(totals: Totals, split: str) -> dict[str, float]:
    """`loss` becomes `loss.valid`, and `loss.chance` becomes `loss.valid_chance`."""
    metrics: dict[str, float] = {}
    for name, entry in totals.items():
        group, _, detail = name.partition(".")
        full = f"{group}.{split}{'_' * bool(detail)}{detail}"
        for number, value in enumerate(mean(entry).flatten().tolist(), 1):
            metrics[f"{full}_{number:02d}" if entry.ndim > 1 else full] = value
    return metrics


class Objective(nn.Module):
    """Holds the network and any weights of its own. Draw randomness from torch, which is seeded."""

    phase = 0

    def __init__(self, model: CPC, settings: LossSettings) -> None:
        super().__init__()
        self.model, self.settings = model, settings

    def forward(self, batch: Inputs) -> Totals:
        """The mean of `loss` is minimised. Every other entry is logged."""
        raise NotImplementedError

    def phase_ends(self) -> list[float]:
        """As shares of the run. Each phase has a learning-rate schedule and a best model of its own."""
        return [1.0]

    def first_phase(self) -> int:
        return 0

    def begin_phase(self, phase: int, sample: Sampler, windows_so_far: int) -> None:
        """Called before the first step of each phase after phase 0. A short run may skip some."""
        self.resume_phase(phase)

    def resume_phase(self, phase: int) -> None:
        self.phase = phase

    def rate_of(self, name: str) -> float:
        """The learning rate of the parameter of that name, as a share of the run's."""
        return 1

    def describe(self) -> dict[str, str]:
        """What its model files must say besides the settings."""
        return {}
