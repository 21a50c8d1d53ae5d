"""One optimisation step, which never waits for the device."""

import copy
import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from cpc_speech.configs.schema import OptimSettings
from cpc_speech.data.augment import Augmenter
from cpc_speech.data.loader import Batch
from cpc_speech.model.errors import InputError
from cpc_speech.model.objectives.base import Inputs, Objective, Sampler, Totals, add_up, mean
from cpc_speech.training.graphs import Graphs
from cpc_speech.training.hardware import Hardware
from cpc_speech.training.optimiser import Optimiser
from cpc_speech.training.ranks import Ranks

log = logging.getLogger("cpc")


class Outcome(NamedTuple):
    totals: Totals
    gradient_norms: Tensor  # per module, before clipping; not finite if the step was skipped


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
        self.objective, self.augment, self.settings = objective.train(), augment, settings
        self.hardware, self.seed = hardware, seed
        self.average_gradients = ranks.gradient_averager(objective) if ranks else lambda: None
        self.averaged = copy.deepcopy(objective).requires_grad_(False) if settings.ema else None
        self.graphs = Graphs(hardware.device, settings.cuda_graphs)
        self.scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        self.has_split = False

        self.weights = list(objective.parameters())
        self.modules: dict[str, list[nn.Parameter]] = {}
        for name, weight in objective.named_parameters():
            if weight.requires_grad:
                module = name.split(".")[1].removesuffix("s") if name.startswith("model.") else "loss"
                self.modules.setdefault(module, []).append(weight)
        self.optimiser = Optimiser(objective, settings, hardware)

    def begin_phase(self, phase: int, sample: Sampler, windows_so_far: int) -> None:
        self.hardware.seed(self.seed, phase, 0)
        self.objective.zero_grad()  # weights that fall out of use must not move
        self.graphs = Graphs(self.hardware.device, self.graphs.enabled)
        self.objective.eval().begin_phase(phase, sample, windows_so_far)
        self.objective.train()
        if self.averaged:
            self.averaged.load_state_dict(self.objective.state_dict())
            self.averaged.resume_phase(phase)

    @property
    def result(self) -> Objective:
        """The weights to validate and to publish."""
        return self.averaged or self.objective

    def step(self, step: int, batches: dict[int, Batch], learning_rate: float) -> Outcome:
        """Take one step on the mean gradient of the batches, which are keyed by their numbers."""
        totals = self._accumulate_within_memory(batches)
        self.average_gradients()
        self.optimiser.set_rate(learning_rate)
        norms = self.graphs(self._update)["norms"]
        if self.averaged and self.settings.ema:
            decay = min(self.settings.ema, (1 + step) / (10 + step))  # forgets the untrained weights
            get_ema_multi_avg_fn(decay)(list(self.averaged.parameters()), self.weights, step)
        return Outcome(totals, norms)

    def clear_gradients(self) -> None:
        # A graph writes to fixed addresses. Otherwise, new tensors save a pass over the old.
        for weight in self.weights:
            weight.grad = weight.grad.zero_() if self.graphs.enabled and weight.grad is not None else None

    def _accumulate_within_memory(self, batches: dict[int, Batch]) -> Totals:
        pieces = 1
        while True:
            self.clear_gradients()
            try:
                return self._accumulate(batches, pieces)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if pieces >= max(len(batch.audio) for batch in batches.values()):
                raise InputError(
                    "out of memory even with one window at a time: shrink data.window or the model"
                )
            if not self.has_split:
                log.warning("Out of memory: batches that do not fit are split. A lower batch_size is faster.")
            self.has_split, pieces = True, 2 * pieces
            self.graphs.disable()

    def _accumulate(self, batches: dict[int, Batch], pieces: int) -> Totals:
        totals = []
        for number, batch in batches.items():
            self.hardware.seed(self.seed, number)
            columns = [x for x in (*batch[:3], batch.labels) if x is not None]
            for piece in zip(*(column.chunk(pieces) for column in columns), strict=True):
                share = torch.full(
                    (), len(piece[0]) / len(batch.audio) / len(batches), device=self.hardware.device
                )
                totals.append(self.graphs(self.backward, share, *piece))
        return add_up(totals) if len(totals) > 1 else totals[0]

    def backward(
        self, share: Tensor, audio: Tensor, lengths: Tensor, speakers: Tensor, labels: Tensor | None = None
    ) -> Totals:
        audio, lengths, augmented = self.augment(audio, lengths)
        with self.hardware.autocast():
            totals = self.objective(Inputs(audio, lengths, speakers, augmented, labels))
        loss = mean(totals["loss"])
        # A loss that is not finite spoils the gradient too, so that every rank skips the step.
        self.scaler.scale(loss).backward(share + 0 * loss.detach())
        return {name: entry.detach() for name, entry in totals.items()}

    def _update(self) -> dict[str, Tensor]:
        return {"norms": self.optimiser.step(self.scaler, list(self.modules.values()))}

    def state_dict(self) -> dict[str, Any]:
        return {
            "weights": self.objective.state_dict(),
            "averaged": self.averaged.state_dict() if self.averaged else None,
            **self.optimiser.state_dict(),
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any], phase: int) -> None:
        self.objective.load_state_dict(state["weights"])
        if self.averaged:
            self.averaged.load_state_dict(state["averaged"] or state["weights"])
        for objective in filter(None, (self.objective, self.averaged)):
            objective.resume_phase(phase)
        self.optimiser.load_state_dict(state)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
