"""The seam between a loss and the trainer: a module from a batch to named totals."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cpc_speech.model.networks.base import Network

# Sums beside their counts. They add up over batches and ranks, and are divided once.
Totals = dict[str, Tensor]


class Inputs(NamedTuple):
    """One batch, from the loader to the objective."""

    audio: Tensor  # [windows, samples], zero past each length
    lengths: Tensor  # 0 for a window whose file turned out to be bad
    speakers: Tensor  # a number per window, equal for one speaker
    augmented: Tensor | None = None  # the same windows with effects, if any are set
    labels: Tensor | None = None  # what a stage gives with each window: symbols, or a teacher's frames
    features: Tensor | None = None  # a frozen source's frames, for a head that is trained on them

    @property
    def heard(self) -> Tensor:
        """The audio for the network that is being trained."""
        return self.audio if self.augmented is None else self.augmented

    def to(self, device: torch.device) -> "Inputs":
        return self._each(lambda column: column.to(device))

    def rows(self, chosen: slice | Tensor) -> "Inputs":
        return self._each(lambda column: column[chosen])

    def _each(self, change: Callable[[Tensor], Tensor]) -> "Inputs":
        return Inputs._make(None if column is None else change(column) for column in self)


class ParameterGroup(NamedTuple):
    """Parameters whose gradient norm is logged under one name."""

    name: str
    modules: list[nn.Module]
    rate: float = 1  # their learning rate, as a share of the run's


def total(summed: Tensor, count: Tensor) -> Tensor:
    """One entry of `Totals`. A vector of sums gives one numbered metric per element."""
    return torch.stack([summed.float(), count.float()])


def mean(entry: Tensor) -> Tensor:
    return entry[0] / entry[1].detach().clamp(min=1)


def add_up(parts: Iterable[Totals]) -> Totals:
    entries: dict[str, list[Tensor]] = {}
    for part in parts:
        for name, entry in part.items():
            entries.setdefault(name, []).append(entry)
    return {name: torch.stack(found).sum(0) for name, found in entries.items()}


def as_metrics(totals: Totals, split: str) -> dict[str, float]:
    """`loss` becomes `loss.valid`, and `loss.chance` becomes `loss.valid_chance`."""
    metrics: dict[str, float] = {}
    for name, entry in totals.items():
        group, _, detail = name.partition(".")
        full = f"{group}.{split}_{detail}" if detail else f"{group}.{split}"
        for number, value in enumerate(mean(entry).flatten().tolist(), 1):
            metrics[f"{full}_{number:02d}" if entry.ndim > 1 else full] = value
    return metrics


class Objective(nn.Module):
    """Holds the network that it trains and any weights of its own. Draw randomness from torch."""

    model: Any

    def __init__(self, model: Network, settings: Any) -> None:
        super().__init__()
        self.model = model
        self.settings = settings

    def forward(self, batch: Inputs) -> Totals:
        """The mean of `loss` is minimised. Every other entry is logged."""
        raise NotImplementedError

    def parameter_groups(self) -> list[ParameterGroup]:
        """A parameter belongs to the first group that holds it, and must be in one."""
        return [ParameterGroup(self.model.part, [self.model]), ParameterGroup("loss", [self])]

    def output_layers(self) -> list[nn.Module]:
        """The layers that give its predictions. Muon leaves these to AdamW."""
        return []

    def prediction_scores(self, audio: Tensor) -> Tensor | None:
        """For the figure of a held-out clip: `[steps ahead, positions]`, if it predicts the future."""
        return None
