"""The training loop. Every rank runs it; only rank 0 has a monitor."""

import itertools
import time
from contextlib import closing
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from configs.schema import Intervals
from data.loader import WindowReader, load_batches
from data.plan import BatchPlan
from training.checkpoints import Checkpoint
from training.meter import Meter
from training.monitor import Monitor
from training.ranks import Ranks
from training.schedule import Budget, Progress, learning_rate
from training.signals import Stopped, StopRequest
from training.stepper import Stepper


@dataclass
class Trainer:
    stepper: Stepper
    plan: BatchPlan
    reader: WindowReader
    meter: Meter
    budget: Budget
    intervals: Intervals
    ranks: Ranks
    peak_rate: float
    workers: int
    progress: Progress = field(default_factory=Progress)

    def state_dict(self) -> dict[str, Any]:
        """No random state is needed: all of it follows from the seed and the data position."""
        return {
            "stepper": self.stepper.state_dict(),
            "progress": asdict(self.progress),
            "totals": self.meter.totals,
            "step_losses": self.meter.step_losses,
            "bad_files": self.meter.bad_files.reasons,
        }

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        self.stepper.load_state_dict(checkpoint["stepper"])
        self.progress = Progress(**checkpoint["progress"])
        self.meter.totals, self.meter.step_losses = checkpoint["totals"], checkpoint["step_losses"]
        self.meter.bad_files.reasons |= checkpoint["bad_files"]

    def train(self, monitor: Monitor | None, stop: StopRequest) -> None:
        progress, budget, intervals, ranks = self.progress, self.budget, self.intervals, self.ranks
        numbers = itertools.count(progress.batches + ranks.rank, ranks.size)
        planned = (self.plan[number] for number in itertools.count(progress.batches + ranks.rank, ranks.size))
        batches = load_batches(
            self.reader, planned, self.workers, self.stepper.hardware.device.type == "cuda"
        )
        if monitor:
            monitor.announce(progress, budget, dict(self.plan.batch_sizes), ranks.size)
            if not progress.step:
                monitor.validate(progress)
        started, saved_at = time.monotonic() - progress.seconds, progress.seconds
        busy = waiting = 0.0
        signal, ends_epoch = 0.0, 0

        def due(every: int | None) -> bool:
            return bool(every and progress.step % every == 0)

        with closing(batches):
            while (left := budget.steps_left(progress)) and not signal:
                began = time.monotonic()
                micro_batches = {
                    next(numbers): next(batches) for _ in range(self.stepper.settings.accumulate)
                }
                waiting += time.monotonic() - began
                rate = learning_rate(
                    progress.step, progress.step + left, self.peak_rate, self.stepper.settings
                )
                self.meter.add(
                    self.stepper.step(progress.step, micro_batches, rate), [*micro_batches.values()]
                )

                epoch = budget.epoch(progress)
                progress.step += 1
                progress.batches += budget.batches_per_step
                signal, progress.seconds = ranks.agree(
                    stop.number, (time.monotonic() - started) * (not ranks.rank)
                )
                ends_epoch = budget.epoch(progress) if budget.epoch(progress) > epoch else 0
                left = budget.steps_left(progress)
                overdue = progress.seconds - saved_at >= 60 * (intervals.checkpoint_minutes or float("inf"))
                log = due(intervals.log_every) or progress.step == 1 or not left
                save = due(intervals.checkpoint_every) or ends_epoch or overdue
                if log or save or signal:
                    self.meter.settle(progress)
                busy += time.monotonic() - began

                if log:
                    self._report(monitor, rate, busy, waiting)
                    busy = waiting = 0.0
                if save:
                    saved_at = progress.seconds
                if monitor and left:
                    monitor.advance(progress, left)
                    if due(intervals.validate_every):
                        monitor.validate(progress)
                    if ends_epoch:
                        monitor.histograms(progress)
                    # In a streak of skipped steps, keep-N would push the good checkpoints out.
                    if signal or (save and not progress.streak):
                        monitor.save(progress, self.state_dict(), ends_epoch)

        finished = not budget.steps_left(progress)
        if monitor and finished:
            monitor.finish(progress, self.state_dict(), ends_epoch)
        ranks.disconnect()
        if not finished:
            raise Stopped(int(signal))

    def _report(self, monitor: Monitor | None, rate: float, busy: float, waiting: float) -> None:
        figures, step_losses, windows = self.meter.report()
        if not monitor:
            return
        norms = zip(self.stepper.modules, self.meter.gradient_norms, strict=False)
        figures |= {f"gradient.{module}": norm for module, norm in norms}
        figures |= {
            "optim.learning_rate": rate,
            "data.bad_files": len(self.meter.bad_files.reasons),
            "optim.skipped_steps": self.progress.skipped,
            "speed.examples_per_second": windows / busy,
            "speed.data_wait_share": waiting / busy,
        }
        if self.stepper.scaler.is_enabled():
            figures["optim.loss_scale"] = self.stepper.scaler.get_scale()
        if self.stepper.hardware.device.type == "cuda":
            figures["memory.device_gb"] = torch.cuda.memory_reserved() / 1e9
        monitor.log(self.progress, self.budget, figures, step_losses)
