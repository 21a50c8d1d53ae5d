"""One optimisation step, which never waits for the device."""

import copy
import logging
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from cpc_speech.configs.schema import OptimSettings
from cpc_speech.data.augment import Augmenter
from cpc_speech.data.loader import Batch
from cpc_speech.model.errors import InputError
from cpc_speech.model.objective import Inputs, Objective, Totals, add_up, mean
from cpc_speech.training.graphs import Graphs
from cpc_speech.training.hardware import Hardware
from cpc_speech.training.ranks import Ranks

log = logging.getLogger("cpc")


class Outcome(NamedTuple):
    totals: Totals
    gradient_norms: Tensor  # per module, before clipping; not finite if the step was skipped


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator raises a type of its own."""
    said = ("out of memory", "can't allocate memory", "CUDNN_STATUS_ALLOC_FAILED")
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
        self.hardware, self.seed, self.average_gradients = (
            hardware,
            seed,
            ranks.gradient_averager(objective) if ranks else lambda: None,
        )
        self.averaged = copy.deepcopy(objective).requires_grad_(False) if settings.ema else None
        self.graphs = Graphs(hardware.device, settings.cuda_graphs)
        self.scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        self.has_split = False

        self.weights = list(objective.parameters())
        self.modules: dict[str, list[nn.Parameter]] = {}
        for name, weight in objective.named_parameters():
            module = name.split(".")[1].removesuffix("s") if name.startswith("model.") else "loss"
            self.modules.setdefault(module, []).append(weight)
        matrices = [w for name, w in objective.named_parameters() if w.ndim > 1 and "weight" in name]
        others = [w for w in self.weights if not any(w is matrix for matrix in matrices)]
        groups: list[dict[str, Any]] = [{"params": matrices}, {"params": others, "weight_decay": 0.0}]
        on_gpu = hardware.device.type == "cuda"
        if on_gpu:
            warnings.filterwarnings("ignore", ".*capturable=True")  # the first steps are eager on purpose
        self.optimiser = torch.optim.AdamW(
            groups,
            lr=torch.zeros((), device=hardware.device) if on_gpu else 0.0,
            weight_decay=settings.weight_decay,
            fused=True,
            capturable=on_gpu,
        )

    @property
    def result(self) -> Objective:
        """The weights to validate and to publish."""
        return self.averaged or self.objective

    def step(self, step: int, batches: dict[int, Batch], learning_rate: float) -> Outcome:
        """Take one step on the mean gradient of the batches, which are keyed by their numbers."""
        totals = self._accumulate_within_memory(batches)
        self.average_gradients()
        for group in self.optimiser.param_groups:
            group["lr"] = group["lr"].fill_(learning_rate) if torch.is_tensor(group["lr"]) else learning_rate
        norms = self.graphs(self._update)["norms"]
        if self.averaged and self.settings.ema:
            decay = min(self.settings.ema, (1 + step) / (10 + step))  # forgets the untrained weights
            get_ema_multi_avg_fn(decay)(list(self.averaged.parameters()), self.weights, step)
        return Outcome(totals, norms)

    def clear_gradients(self) -> None:
        # A graph writes to fixed addresses. Otherwise, new tensors save a pass over the old.
        self.optimiser.zero_grad(set_to_none=not self.graphs.enabled)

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
            columns = (column.chunk(pieces) for column in (batch.audio, batch.lengths, batch.speakers))
            for audio, lengths, speakers in zip(*columns, strict=True):
                share = torch.full(
                    (), len(audio) / len(batch.audio) / len(batches), device=self.hardware.device
                )
                totals.append(self.graphs(self.backward, audio, lengths, speakers, share))
        return add_up(totals) if len(totals) > 1 else totals[0]

    def backward(self, audio: Tensor, lengths: Tensor, speakers: Tensor, share: Tensor) -> Totals:
        audio, lengths, augmented = self.augment(audio, lengths)
        with self.hardware.autocast():
            totals = self.objective(Inputs(audio, lengths, speakers, augmented))
        loss = mean(totals["loss"])
        # A loss that is not finite spoils the gradient too, so that every rank skips the step.
        self.scaler.scale(loss).backward(share + 0 * loss.detach())
        return {name: entry.detach() for name, entry in totals.items()}

    def _update(self) -> dict[str, Tensor]:
        self.scaler.unscale_(self.optimiser)
        gradients = ([w.grad for w in weights if w.grad is not None] for weights in self.modules.values())
        norms = torch.stack(
            [nn.utils.get_total_norm(module).to(self.hardware.device) for module in gradients]
        )
        norm = norms.norm()
        if self.settings.clip:
            nn.utils.clip_grads_with_norm_(self.weights, self.settings.clip, norm)
        # As under GradScaler, the fused kernel reads this flag and leaves everything untouched.
        self.optimiser.found_inf = (~norm.isfinite()).float()  # type: ignore[attr-defined]
        self.optimiser.step()
        self.scaler.update()
        return {"norms": norms}

    def state_dict(self) -> dict[str, Any]:
        return {
            "weights": self.objective.state_dict(),
            "averaged": self.averaged.state_dict() if self.averaged else None,
            "optimiser": self.optimiser.state_dict()["state"],
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.objective.load_state_dict(state["weights"])
        if self.averaged:
            self.averaged.load_state_dict(state["averaged"] or state["weights"])
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": state["optimiser"]})
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
