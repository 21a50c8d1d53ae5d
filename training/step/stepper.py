"""One optimisation step, which never waits for the device."""

import copy
import logging
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from cpc_speech.configs.training import OptimSettings
from cpc_speech.data.batches.augment import Augmenter
from cpc_speech.model.errors import InputError
from cpc_speech.model.objectives.base import Inputs, Objective, Totals, add_up, mean
from cpc_speech.training.process.hardware import Hardware
from cpc_speech.training.process.ranks import Ranks
from cpc_speech.training.step.graphs import Graphs
from cpc_speech.training.step.optimiser import Optimiser, Threads

log = logging.getLogger("cpc")


class Outcome(NamedTuple):
    totals: Totals
    gradient_norms: Tensor  # per parameter group, before clipping; not finite if the step was skipped


def is_out_of_memory(error: BaseException) -> bool:
    """Only PyTorch's CUDA allocator raises a type of its own. The CPU's, cuDNN and cuBLAS do not."""
    said = (
        "out of memory",
        "can't allocate memory",
        "_ALLOC_FAILED",
        "_ALLOCATION_FAILED",
        "unable to find an engine",
        "Unable to find a valid cuDNN algorithm",
    )
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(text in str(error) for text in said)


def as_columns(batch: Inputs) -> list[Tensor]:
    """A loaded batch as plain tensors, which is what a CUDA graph takes."""
    columns = [batch.audio, batch.lengths, batch.speakers, batch.labels, batch.features]
    return [column for column in columns if column is not None]  # features never come without labels


class Stepper:
    """Owns all that a step changes: weights, optimiser, loss scale and averaged weights."""

    def __init__(
        self,
        objective: Objective,
        augment: Augmenter,
        settings: OptimSettings,
        hardware: Hardware,
        seed: int,
        ranks: Ranks | None = None,
    ) -> None:
        self.objective = objective.train()
        self.augment = augment
        self.settings = settings
        self.hardware = hardware
        self.seed = seed
        self.ranks = ranks
        if ranks:
            ranks.share_weights(objective)
        self.averaged = copy.deepcopy(objective).requires_grad_(False) if settings.ema else None
        self.graphs = Graphs(hardware.device, settings.cuda_graphs)
        self.scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        self.optimiser = Optimiser(objective, settings, hardware)
        self.weights = self.optimiser.weights
        self.pieces = 1  # that each batch is split into, since the memory ran out

    @property
    def result(self) -> Objective:
        """The weights to validate and to publish."""
        return self.averaged or self.objective

    def step(self, step: int, batches: dict[int, Inputs], learning_rate: float) -> Outcome:
        """Take one step on the mean gradient of the batches, which are keyed by their numbers."""
        totals = self._accumulate_within_memory(batches)
        return Outcome(totals, self.update(step, learning_rate))

    def update(self, step: int, learning_rate: float, threads: Threads | None = None) -> Tensor:
        """From the gradients as they stand, whose norms it returns."""
        if self.ranks:
            self.ranks.average_gradients(self.weights)
        self.optimiser.set_rate(learning_rate)
        norms = self.optimiser.step(self.scaler, threads) if threads else self.graphs(self._update)["norms"]
        self._average(step)
        return norms

    def _average(self, step: int) -> None:
        if not (self.averaged and self.settings.ema):
            return
        decay = min(self.settings.ema, (1 + step) / (10 + step))  # forgets the first weights
        get_ema_multi_avg_fn(decay)(list(self.averaged.parameters()), list(self.objective.parameters()), step)
        # Buffers, such as batch norm's statistics, are running means already.
        for averaged, latest in zip(self.averaged.buffers(), self.objective.buffers(), strict=True):
            averaged.copy_(latest.detach())

    def clear_gradients(self) -> None:
        # A graph writes to fixed addresses. Otherwise, new tensors save a pass over the old.
        for weight in self.weights:
            weight.grad = weight.grad.zero_() if self.graphs.enabled and weight.grad is not None else None

    def _accumulate_within_memory(self, batches: dict[int, Inputs]) -> Totals:
        while True:
            self.clear_gradients()
            try:
                return self._accumulate(batches)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if self.pieces >= max(len(batch.audio) for batch in batches.values()):
                raise InputError(
                    "out of memory even with one window at a time: shrink data.window or the model"
                )
            if self.pieces == 1:
                log.warning("Out of memory: batches are split from now on. A lower batch_size is faster.")
            self.pieces *= 2
            self.graphs.disable()

    def _accumulate(self, batches: dict[int, Inputs]) -> Totals:
        totals = []
        for number, batch in batches.items():
            self.hardware.seed(self.seed, number)
            windows = len(batch.audio)
            size = math.ceil(windows / self.pieces)
            for first in range(0, windows, size):
                piece = batch.rows(slice(first, first + size))
                share = torch.full((), len(piece.audio) / windows / len(batches), device=self.hardware.device)
                totals.append(self.graphs(self.backward, share, *as_columns(piece)))
        return add_up(totals) if len(totals) > 1 else totals[0]

    def backward(
        self,
        share: Tensor,
        audio: Tensor,
        lengths: Tensor,
        speakers: Tensor,
        labels: Tensor | None = None,
        features: Tensor | None = None,
    ) -> Totals:
        batch = self.augment(Inputs(audio, lengths, speakers, labels=labels, features=features))
        with self.hardware.autocast():
            totals = self.objective(batch)
        loss = mean(totals["loss"])
        # A loss that is not finite spoils the gradient too, so that every rank skips the step.
        self.scaler.scale(loss).backward(share + 0 * loss.detach())
        return {name: entry.detach() for name, entry in totals.items()}

    def _update(self) -> dict[str, Tensor]:
        return {"norms": self.optimiser.step(self.scaler)}

    def state_dict(self) -> dict[str, Any]:
        return {
            "weights": self.objective.state_dict(),
            "averaged": self.averaged.state_dict() if self.averaged else None,
            "optimiser": self.optimiser.state_dict(),
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.objective.load_state_dict(state["weights"])
        if self.averaged:
            self.averaged.load_state_dict(state["averaged"] or state["weights"])
        self.optimiser.load_state_dict(state["optimiser"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
