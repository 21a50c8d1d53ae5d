"""Where a run stands, when each stage ends, and the learning rate that follows from both."""

import math
from dataclasses import dataclass, field

from cpc_speech.configs.training import DEFAULT_EPOCHS, Limits, OptimSettings

SHORTEST_DECAY = 1000  # steps
LINEAR_DECAY = 0.6  # the last share of a stage


@dataclass
class Mark:
    """A moment of a run."""

    step: int = 0
    batches: int = 0  # consumed by all ranks: the data position, whatever their number
    seconds: float = 0.0  # on rank 0's clock


@dataclass
class Progress(Mark):
    skipped: int = 0
    streak: int = 0  # skipped steps in a row
    stage: str = ""
    began: Mark = field(default_factory=Mark)  # when that stage did
    batches_per_epoch: int = 0  # as the first stage had them; later stages count epochs in the same steps
    steps_by_stage: dict[str, int] = field(default_factory=dict)
    readings: dict[int, float] | None = None  # of the clock, by step; None if they cannot give a rerun
    go_back_to: str = ""  # an earlier stage, which a raised limit pays for again

    @property
    def steps_in_stage(self) -> int:
        return self.step - self.began.step


@dataclass(frozen=True)
class Budget:
    limits: Limits
    batches_per_epoch: int
    batches_per_step: int

    @property
    def has_own_limit(self) -> bool:
        return any(value for _, value in self.limits)

    @property
    def epoch_limit(self) -> int | None:
        return self.limits.num_epochs if self.has_own_limit else DEFAULT_EPOCHS

    @property
    def steps_per_epoch(self) -> float:
        return self.batches_per_epoch / self.batches_per_step

    def describe(self) -> str:
        if not self.has_own_limit:
            return f"num_epochs={DEFAULT_EPOCHS} (the default, as no limit was set)"
        return " or ".join(f"{name}={value}" for name, value in self.limits if value)

    def epochs(self, progress: Progress) -> float:
        return progress.batches / self.batches_per_epoch

    def share_spent(self, progress: Progress) -> float:
        """Of the limit that is nearest."""
        return max(
            progress.step / (self.limits.max_steps or math.inf),
            self.epochs(progress) / (self.epoch_limit or math.inf),
            progress.seconds / (60 * (self.limits.max_minutes or math.inf)),
        )

    def steps_left(self, progress: Progress, portion: float = 1) -> float:
        """Until the stage has had `portion` of what was left when it began. By default, until the run ends.

        Under a time limit this is an estimate from the stage's pace so far.
        """
        began = progress.began
        left = math.inf
        if self.limits.max_steps:
            left = round(portion * (self.limits.max_steps - began.step)) - progress.steps_in_stage
        if self.epoch_limit:
            last_batch = self.epoch_limit * self.batches_per_epoch
            batches = round(portion * (last_batch - began.batches)) - (progress.batches - began.batches)
            left = min(left, math.ceil(batches / self.batches_per_step))
        elapsed = progress.seconds - began.seconds
        if self.limits.max_minutes and elapsed:
            allowed = portion * (60 * self.limits.max_minutes - began.seconds)
            left = min(left, (allowed / elapsed - 1) * progress.steps_in_stage)
        return max(left, 0)


def learning_rate(step: int, total: float, epoch: float, peak: float, settings: OptimSettings) -> float:
    """The rate of the update that follows `step` of a stage's `total`. `epoch` counts steps too."""
    if settings.schedule == "constant":
        return peak
    if settings.schedule == "linear":
        warming = (step + 1) / max(1, settings.warmup)
        decaying = (1 - step / max(1, total)) / LINEAR_DECAY + 0.02
        return peak * min(1, warming, decaying)
    warmup = min(settings.warmup, total / 2)
    if step < warmup:
        return peak * min(1, (step + 1) / warmup)
    if total in (0, math.inf):  # a stage with no share of its own, or a time limit before any step is timed
        return peak
    # At a low rate, a model memorises audio that it is given again and again. So the decay is bounded.
    decay = min(total - warmup, max(SHORTEST_DECAY, epoch * (settings.decay_epochs or math.inf)))
    return peak * math.sin(math.pi / 2 * min(1, (total - step) / decay)) ** 2
