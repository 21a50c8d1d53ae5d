"""AdamW, and Muon for the hidden matrices. A step that is not finite is skipped on the device."""

import warnings
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from cpc_speech.configs.schema import OptimSettings
from cpc_speech.model.objectives.base import Objective
from cpc_speech.training.hardware import Hardware

MOMENTUM, ITERATIONS = 0.9, 4
QUINTIC = (3.4445, -4.775, 2.0315)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Newton-Schulz on a batch: each singular value goes to about 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x, (a, b, c) = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7), QUINTIC
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Optimiser:
    """PyTorch's own Muon takes one matrix at a time, and cannot skip a step without waiting."""

    def __init__(self, objective: Objective, settings: OptimSettings, hardware: Hardware) -> None:
        self.settings, on_gpu = settings, hardware.device.type == "cuda"
        self.dtype = torch.bfloat16 if hardware.precision == "bf16" else torch.float32
        self.rate = torch.zeros((), device=hardware.device)
        adam: dict[tuple[bool, float], list[nn.Parameter]] = defaultdict(list)
        self.muon: dict[tuple[str, torch.Size, float], list[nn.Parameter]] = defaultdict(list)
        for name, weight in objective.named_parameters():
            is_matrix, scale = weight.ndim > 1 and "weight" in name, objective.rate_of(name)
            # Stacked predictors are several matrices in one tensor.
            if (
                settings.muon
                and is_matrix
                and "head." not in name
                and (weight.ndim == 2 or name.startswith("model."))
            ):
                self.muon[".".join(name.split(".")[:2]), weight.shape, scale].append(weight)
            else:
                adam[not is_matrix, scale].append(weight)
        groups = [
            {"params": weights, "scale": scale, "weight_decay": 0.0 if is_other else settings.weight_decay}
            | {"lr": self.rate.clone() if on_gpu else 0.0}
            for (is_other, scale), weights in sorted(adam.items(), key=lambda group: group[0])
        ]
        if on_gpu:
            warnings.filterwarnings("ignore", ".*capturable=True")  # the first steps are eager on purpose
        self.adam = torch.optim.AdamW(groups, fused=True, capturable=on_gpu)
        self.momenta = [torch.zeros_like(torch.stack(list(ws)).flatten(2)) for ws in self.muon.values()]

    def set_rate(self, rate: float) -> None:
        self.rate.fill_(rate * self.settings.muon)
        for group in self.adam.param_groups:
            own = rate * group["scale"]
            group["lr"] = group["lr"].fill_(own) if torch.is_tensor(group["lr"]) else own

    @torch.no_grad()
    def step(self, scaler: torch.amp.GradScaler, modules: list[list[nn.Parameter]]) -> Tensor:
        """Returns the norm of each module's gradient, before clipping."""
        weights = [weight for module in modules for weight in module]
        if scaler.is_enabled():
            scaler.unscale_(self.adam)
            factor = 1 / scaler.scale(torch.ones_like(self.rate))
            for gradient in (w.grad for group in self.muon.values() for w in group if w.grad is not None):
                gradient.mul_(factor)
        gradients = ([w.grad for w in module if w.grad is not None] for module in modules)
        norms = torch.stack(
            [nn.utils.get_total_norm(each) if each else torch.zeros_like(self.rate) for each in gradients]
        )
        norm = norms.norm()
        if self.settings.clip:
            nn.utils.clip_grads_with_norm_(weights, self.settings.clip, norm)
        is_finite = norm.isfinite()
        # As under GradScaler, the fused kernel reads this flag and leaves everything untouched.
        self.adam.found_inf = (~is_finite).float()  # type: ignore[attr-defined]
        self.adam.step()
        self._muon_step(is_finite.float())
        scaler.update()
        return norms

    def _muon_step(self, taken: Tensor) -> None:
        """Jordan et al. 2024, on all matrices of one shape at once."""
        for ((_, _, scale), weights), momentum in zip(self.muon.items(), self.momenta, strict=True):
            gradients = [weight.grad for weight in weights if weight.grad is not None]
            if len(gradients) < len(weights):  # their module is not in use in this phase
                continue
            gradient, rate = (
                torch.stack(gradients).flatten(2).nan_to_num_(0, 0, 0).mul_(taken),
                self.rate * taken * scale,
            )
            momentum.lerp_(gradient, taken * (1 - MOMENTUM))
            update = orthogonalise(gradient.lerp_(momentum, MOMENTUM).to(self.dtype))
            gain, decay = (
                -rate * max(1, update.shape[1] / update.shape[2]) ** 0.5,
                1 - rate * self.settings.weight_decay,
            )
            for weight, change in zip(weights, update.float() * gain, strict=True):
                torch.addcmul(change.reshape(weight.shape), weight, decay, out=weight)

    def state_dict(self) -> dict[str, Any]:
        return {"optimiser": self.adam.state_dict()["state"], "momenta": self.momenta}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.adam.load_state_dict(self.adam.state_dict() | {"state": state["optimiser"]})
        for momentum, stored in zip(self.momenta, state.get("momenta", []), strict=True):
            momentum.copy_(stored)
