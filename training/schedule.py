"""Where a run stands, when it ends, and the learning rate that follows from both."""

import math
from dataclasses import dataclass

from cpc_speech.configs.schema import DEFAULT_EPOCHS, Limits, OptimSettings

SHORTEST_DECAY = 1000  # steps
LINEAR_DECAY = 0.6  # the last share of a phase


@dataclass
class Progress:
    step: int = 0
    batches: int = 0  # consumed by all ranks: the data position, whatever their number
    seconds: float = 0.0  # on rank 0's clock
    skipped: int = 0
    streak: int = 0  # skipped steps in a row
    phase: int = 0
    phase_began: int = 0  # at this step


@dataclass(frozen=True)
class Budget:
    limits: Limits
    batches_per_epoch: int
    batches_per_step: int

    @property
    def has_own_limit(self) -> bool:
        return any(value for _, value in self.limits)

    @property
    def steps_per_epoch(self) -> float:
        return self.batches_per_epoch / self.batches_per_step

    def describe(self) -> str:
        if not self.has_own_limit:
            return f"num_epochs={DEFAULT_EPOCHS} (the default, as no limit was set)"
        return " or ".join(f"{name}={value}" for name, value in self.limits if value)

    def epoch(self, progress: Progress) -> int:
        """How many epochs are complete."""
        return progress.batches // self.batches_per_epoch

    def share_done(self, progress: Progress) -> float:
        return progress.step / (progress.step + self.steps_left(progress)) if progress.step else 0.0

    def steps_left(self, progress: Progress) -> float:
        """Until the first limit. Under a time limit this is an estimate from the pace so far."""
        left = math.inf
        if self.limits.max_steps:
            left = self.limits.max_steps - progress.step
        if epochs := self.limits.num_epochs if self.has_own_limit else DEFAULT_EPOCHS:
            batches = epochs * self.batches_per_epoch - progress.batches
            left = min(left, math.ceil(batches / self.batches_per_step))
        if self.limits.max_minutes and progress.seconds:
            left = min(left, (60 * self.limits.max_minutes / progress.seconds - 1) * progress.step)
        return max(left, 0)


def learning_rate(step: int, total: float, epoch: float, peak: float, settings: OptimSettings) -> float:
    """The rate of the update that follows `step` finished ones. `total` and `epoch` count steps."""
    if settings.schedule == "constant":
        return peak
    warmup = min(settings.warmup, total / 2)
    if step < warmup:
        return peak * min(1, (step + 1) / warmup)
    if total == math.inf:  # a time limit, before any step has been timed
        return peak
    # At a low rate, a model memorises audio that it is given again and again. So that phase is bounded.
    decay = min(total - warmup, max(SHORTEST_DECAY, epoch * (settings.decay_epochs or math.inf)))
    return peak * math.sin(math.pi / 2 * min(1, (total - step) / decay)) ** 2


def linear_rate(step: int, share_done: float, peak: float, settings: OptimSettings) -> float:
    """Both arguments count from the start of the phase."""
    return peak * min(1, (step + 1) / max(1, settings.warmup), (1 - share_done) / LINEAR_DECAY + 0.02)
