"""Training metrics, left on the device until someone needs them."""

import logging
from dataclasses import dataclass, field

import torch
from torch import Tensor

from cpc_speech.data.corpus import BadFiles
from cpc_speech.data.loader import Batch
from cpc_speech.model.cpc import Learner
from cpc_speech.model.errors import InputError
from cpc_speech.model.infonce import LOSS
from cpc_speech.training.ranks import Ranks
from cpc_speech.training.schedule import Progress
from cpc_speech.training.stepper import Outcome

log = logging.getLogger("cpc")


@dataclass
class Meter:
    learner: Learner
    ranks: Ranks
    bad_files: BadFiles
    max_skipped: int
    totals: Tensor | None = None  # over all ranks, since the last report
    pending: list[Outcome] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)
    step_losses: dict[int, float] = field(default_factory=dict)
    gradient_norms: list[float] = field(default_factory=list)
    local_windows: int = 0
    windows: int = 0

    def add(self, outcome: Outcome, batches: list[Batch]) -> None:
        self.pending.append(outcome)
        for batch in batches:
            self.problems |= batch.problems
            self.local_windows += len(batch.audio)

    def settle(self, progress: Progress) -> None:
        """Wait for the device, add up over the ranks, and count the steps that were skipped."""
        totals, norms = (torch.stack(column).cpu() for column in zip(*self.pending, strict=True))
        everyone = self.ranks.gather((totals, self.local_windows, self.problems))
        self.pending, self.local_windows, self.problems = [], 0, {}
        for _, windows, problems in everyone:
            self.windows += windows
            self.bad_files.add(problems)

        totals = torch.stack([theirs for theirs, _, _ in everyone]).sum(0).double()
        losses = self.learner.mean(totals)[:, LOSS].tolist()
        taken = norms.norm(dim=1).isfinite()
        for step, (loss, ok) in enumerate(
            zip(losses, taken.tolist(), strict=True), progress.step - len(losses) + 1
        ):
            progress.skipped += not ok
            progress.streak = 0 if ok else progress.streak + 1
            if ok:
                self.step_losses[step] = loss
            elif progress.streak >= self.max_skipped:
                raise InputError(
                    f"the loss or gradient was not finite for {progress.streak} steps in a row, up to "
                    f"step {step}. Earlier checkpoints are intact. Try a lower learning_rate"
                )
        if taken.any():
            self.totals = totals[taken].sum(0) + (0 if self.totals is None else self.totals)
            self.gradient_norms = norms[taken][-1].tolist()

    def report(self) -> tuple[dict[str, float], dict[int, float], int]:
        """The means, each step's loss and the number of windows since the last report."""
        means = {} if self.totals is None else self.learner.report(self.totals, "train")
        report = means, self.step_losses, self.windows
        self.totals, self.step_losses, self.windows = None, {}, 0
        return report
