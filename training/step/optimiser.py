"""AdamW, and Muon for the hidden matrices. A step that is not finite is skipped on the device."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Executor
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cpc_speech.configs.training import OptimSettings
from cpc_speech.model.errors import InputError
from cpc_speech.model.layers.predictors import Stacked, StackedLinear
from cpc_speech.model.objectives.base import Objective
from cpc_speech.training.process.hardware import Hardware

MOMENTUM = 0.9
NEWTON_SCHULZ_STEPS = 4
QUINTIC = (3.4445, -4.775, 2.0315)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Newton-Schulz on a batch: each singular value goes to about 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = QUINTIC
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Threads(NamedTuple):
    """On a CPU, these share the matrices among them."""

    pool: Executor
    size: int


class Trainable(NamedTuple):
    weight: nn.Parameter
    name: str
    group: str
    rate: float  # as a share of the stage's
    decays: bool  # matrices do; biases and gains do not
    is_hidden_matrix: bool


def _trainables(objective: Objective) -> Iterator[Trainable]:
    groups = objective.parameter_groups()
    group_of = {
        weight: group for group in reversed(groups) for each in group.modules for weight in each.parameters()
    }
    outputs = {weight for layer in objective.output_layers() for weight in layer.parameters()}
    owner_of = {
        weight: module for module in objective.modules() for weight in module.parameters(recurse=False)
    }
    for name, weight in objective.named_parameters():
        if not weight.requires_grad:
            continue
        if weight not in group_of:
            raise InputError(f"{name} is in none of {type(objective).__name__}'s parameter groups")
        owner = owner_of[weight]
        if isinstance(owner, Stacked):
            decays = isinstance(owner, StackedLinear) and weight is owner.weight
            is_hidden_matrix = False
        else:
            decays = weight.ndim > 1
            is_hidden_matrix = decays and weight not in outputs
        yield Trainable(weight, name, group_of[weight].name, group_of[weight].rate, decays, is_hidden_matrix)


class Optimiser:
    """PyTorch's own Muon takes one matrix at a time, and cannot skip a step without waiting."""

    def __init__(self, objective: Objective, settings: OptimSettings, hardware: Hardware) -> None:
        self.settings = settings
        self.muon_dtype = torch.bfloat16 if hardware.precision == "bf16" else torch.float32
        self.muon_rate = torch.zeros((), device=hardware.device)
        trainables = list(_trainables(objective))
        self.weights = [each.weight for each in trainables]
        self.groups: dict[str, list[nn.Parameter]] = {}
        for each in trainables:
            self.groups.setdefault(each.group, []).append(each.weight)

        self.by_muon = [each for each in trainables if settings.muon and each.is_hidden_matrix]
        self.momenta = {each.name: torch.zeros_like(each.weight).flatten(1) for each in self.by_muon}
        self.by_adam = [each for each in trainables if each.name not in self.momenta]
        self.adam = self._make_adam(on_gpu=hardware.device.type == "cuda")
        # The scaler looks for overflow in one optimiser's gradients, so it is shown one that has them all.
        self.all_weights = torch.optim.SGD(self.weights)

    def _make_adam(self, on_gpu: bool) -> torch.optim.AdamW:
        alike = defaultdict(list)
        for each in self.by_adam:
            alike[each.decays, each.rate].append(each.weight)
        groups = [
            {
                "params": weights,
                "share": rate,
                "lr": torch.zeros_like(self.muon_rate) if on_gpu else 0.0,
                "weight_decay": self.settings.weight_decay if decays else 0.0,
            }
            for (decays, rate), weights in alike.items()
        ]
        if on_gpu:
            warnings.filterwarnings("ignore", ".*capturable=True")  # the first steps are eager on purpose
        return torch.optim.AdamW(groups or [{"params": [], "share": 1}], fused=True, capturable=on_gpu)

    def set_rate(self, rate: float) -> None:
        self.muon_rate.fill_(rate * self.settings.muon)
        for group in self.adam.param_groups:
            own = rate * group["share"]
            group["lr"] = group["lr"].fill_(own) if torch.is_tensor(group["lr"]) else own

    @torch.no_grad()
    def step(self, scaler: torch.amp.GradScaler, threads: Threads | None = None) -> Tensor:
        """Returns the norm of each group's gradient, before clipping."""
        scaler.unscale_(self.all_weights)
        norms = torch.stack([self._gradient_norm(weights) for weights in self.groups.values()])
        norm = norms.norm()
        if self.settings.clip:
            nn.utils.clip_grads_with_norm_(self.weights, self.settings.clip, norm)
        is_finite = norm.isfinite()
        # As under GradScaler, the fused kernel reads this flag and leaves everything untouched.
        self.adam.found_inf = (~is_finite).float()  # type: ignore[attr-defined]
        self.adam.step()
        self._muon_step(is_finite.float(), threads)
        scaler.update()
        return norms

    def _gradient_norm(self, weights: list[nn.Parameter]) -> Tensor:
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        return nn.utils.get_total_norm(gradients) if gradients else torch.zeros_like(self.muon_rate)

    def _muon_step(self, taken: Tensor, threads: Threads | None) -> None:
        """Jordan et al. 2024, on all matrices of one shape at once. `taken` is 0 for a step to be skipped."""
        alike = defaultdict(list)
        for each in self.by_muon:
            if each.weight.grad is not None:
                alike[self.momenta[each.name].shape, each.rate].append(each)
        if not threads:
            for matrices in alike.values():
                self._update_alike(taken, matrices)
            return
        tasks = [each[first :: threads.size] for each in alike.values() for first in range(threads.size)]
        largest_first = sorted(filter(None, tasks), key=lambda task: -len(task) * task[0].weight.numel())
        list(threads.pool.map(partial(self._update_alike, taken), largest_first))

    @torch.no_grad()
    def _update_alike(self, taken: Tensor, matrices: list[Trainable]) -> None:
        directions = []
        for each in matrices:
            assert each.weight.grad is not None
            momentum = self.momenta[each.name]
            gradient = each.weight.grad.flatten(1).nan_to_num(0, 0, 0).mul_(taken)
            momentum.lerp_(gradient, taken * (1 - MOMENTUM))
            directions.append(gradient.lerp_(momentum, MOMENTUM).to(self.muon_dtype))  # Nesterov's

        rows, columns = directions[0].shape
        rate = self.muon_rate * taken * matrices[0].rate
        changes = orthogonalise(torch.stack(directions)).float() * (-rate * max(1, rows / columns) ** 0.5)
        decay = 1 - rate * self.settings.weight_decay
        for each, change in zip(matrices, changes, strict=True):
            torch.addcmul(change.reshape(each.weight.shape), each.weight, decay, out=each.weight)

    def state_dict(self) -> dict[str, Any]:
        """By the parameters' names."""
        adam = {
            each.name: self.adam.state[each.weight] for each in self.by_adam if each.weight in self.adam.state
        }
        return {"adam": adam, "momenta": self.momenta}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        name_of = {each.weight: each.name for each in self.by_adam}
        in_order = [name_of[weight] for group in self.adam.param_groups for weight in group["params"]]
        by_index = {
            index: state["adam"][name] for index, name in enumerate(in_order) if name in state["adam"]
        }
        self.adam.load_state_dict(self.adam.state_dict() | {"state": by_index})
        for name, momentum in self.momenta.items():
            if name in state["momenta"]:
                momentum.copy_(state["momenta"][name])
