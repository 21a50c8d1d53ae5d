"""Signs that a run is not learning."""

import torch
from torch import Tensor

STEPS_TO_LEAVE_CHANCE = 200


def effective_rank(features: Tensor) -> float:
    """In how many directions `[windows, frames, dim]` varies (Roy and Vetterli 2007); 0 if in none."""
    # Windows are compared at equal times, since a context varies at its start even on silence.
    centred = (features - features.mean(0)).flatten(0, 1).double()
    if centred.square().mean() <= 1e-10 * features.square().mean():
        return 0.0
    spread = torch.linalg.eigvalsh(centred.T @ centred).clamp(min=0).sqrt()
    return torch.special.entr(spread / spread.sum()).sum().exp().item()


def diagnose(metrics: dict[str, float], step: int) -> str | None:
    if metrics.get("features.effective_rank", 2) < 2:
        return (
            "The model has collapsed: it gives almost the same features for any audio. "
            "Try a lower learning_rate, and check that the audio is not silent."
        )
    chance = metrics.get("loss.valid_chance", torch.inf)
    if step >= STEPS_TO_LEAVE_CHANCE and metrics["loss.valid"] > 0.99 * chance > 0:
        return (
            f"After {step} steps the held-out loss is no better than chance: the model is not learning. "
            "Check learning_rate and the audio."
        )
    return None
