"""Training metrics, left on the device until someone needs them."""

from dataclasses import dataclass, field

import torch

from cpc_speech.data.corpus import BadFiles
from cpc_speech.model.errors import InputError
from cpc_speech.model.objectives.base import Totals, add_up, as_metrics, mean
from cpc_speech.training.loop.state import TrainingState
from cpc_speech.training.process.ranks import Ranks
from cpc_speech.training.step.stepper import Outcome


def _on_host(steps: list[Totals]) -> list[Totals]:
    """In one copy, since each would wait for the device."""
    entries = [entry.flatten() for totals in steps for entry in totals.values()]
    copies = iter(torch.cat(entries).cpu().double().split([len(entry) for entry in entries]))
    return [{name: next(copies).view(x.shape) for name, x in totals.items()} for totals in steps]


@dataclass
class Meter:
    state: TrainingState
    ranks: Ranks
    bad_files: BadFiles
    max_skipped: int
    pending: list[Outcome] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)
    gradient_norms: list[float] = field(default_factory=list)
    local_windows: int = 0
    windows: int = 0

    def add(self, outcome: Outcome, windows: int, problems: dict[str, str]) -> None:
        self.pending.append(outcome)
        self.local_windows += windows
        self.problems |= problems

    def settle(self) -> None:
        """Wait for the device, add up over the ranks, and count the steps that were skipped."""
        state = self.state
        progress = state.progress
        norms = torch.stack([outcome.gradient_norms for outcome in self.pending]).cpu()
        own = _on_host([outcome.totals for outcome in self.pending])
        by_rank = self.ranks.gather((own, self.local_windows, self.problems))
        steps, windows, problems = zip(*by_rank, strict=True)
        self.pending = []
        self.local_windows = 0
        self.problems = {}
        self.windows += sum(windows)
        for found in problems:
            self.bad_files.add(found)

        first = progress.step - len(norms) + 1
        for step, (norm, *parts) in enumerate(zip(norms, *steps, strict=True), first):
            taken = bool(norm.norm().isfinite())
            progress.skipped += 0 if taken else 1
            progress.streak = 0 if taken else progress.streak + 1
            if taken:
                state.step_losses[step] = mean(add_up(parts)["loss"]).item()
                state.totals = add_up([state.totals, *parts])
                self.gradient_norms = norm.tolist()
            elif progress.streak >= self.max_skipped:
                raise InputError(
                    f"the loss or gradient was not finite for {progress.streak} steps in a row, up to "
                    f"step {step}. Earlier checkpoints are intact. Try a lower learning_rate"
                )

    def report(self) -> tuple[dict[str, float], dict[int, float], int]:
        """The means, each step's loss and the number of windows since the last report."""
        report = as_metrics(self.state.totals, "train"), self.state.step_losses, self.windows
        self.state.totals = {}
        self.state.step_losses = {}
        self.windows = 0
        return report
