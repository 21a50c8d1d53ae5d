"""The training loop. Every rank runs it; only rank 0 has a monitor."""

import itertools
import math
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from cpc_speech.configs.schema import Intervals
from cpc_speech.data.loader import Batch, WindowReader, load_batches
from cpc_speech.data.plan import BatchPlan
from cpc_speech.training.checkpoints import Checkpoint
from cpc_speech.training.meter import Meter
from cpc_speech.training.monitor import Monitor
from cpc_speech.training.ranks import Ranks
from cpc_speech.training.schedule import Budget, Progress, learning_rate
from cpc_speech.training.signals import Stopped, StopRequest
from cpc_speech.training.stepper import Stepper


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
    rate: float = 0.0  # of the latest step
    saved_at: float = 0.0
    busy: float = 0.0  # seconds of steps since the last report
    waiting: float = 0.0  # the part of them spent waiting for data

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
        progress, budget, ranks = self.progress, self.budget, self.ranks
        if monitor:
            monitor.announce(progress, budget, dict(self.plan.batch_sizes), ranks.size)
            if not progress.step:
                monitor.validate(progress)

        started, self.saved_at = time.monotonic() - progress.seconds, progress.seconds
        signal, ends_epoch = 0.0, 0
        with closing(self._batches()) as batches:
            while budget.steps_left(progress) and not signal:
                epoch = budget.epoch(progress)
                self._step(batches)
                clock = time.monotonic() - started if ranks.rank == 0 else 0
                signal, progress.seconds = ranks.agree(stop.number, clock)
                ends_epoch = budget.epoch(progress) if budget.epoch(progress) > epoch else 0
                self._between_steps(monitor, ends_epoch, stopping=bool(signal))

        finished = not budget.steps_left(progress)
        if monitor and finished:
            monitor.finish(progress, self.state_dict(), ends_epoch)
        ranks.disconnect()
        if not finished:
            raise Stopped(int(signal))

    def _numbers(self) -> Iterator[int]:
        """Of this rank's batches, from the present position on."""
        return itertools.count(self.progress.batches + self.ranks.rank, self.ranks.size)

    def _batches(self) -> Generator[Batch, None, None]:
        planned = (self.plan[number] for number in self._numbers())
        return load_batches(self.reader, planned, self.workers, self.stepper.hardware.device.type == "cuda")

    def _step(self, batches: Iterator[Batch]) -> None:
        progress, settings, began = self.progress, self.stepper.settings, time.monotonic()
        numbered = dict(zip(self._numbers(), itertools.islice(batches, settings.accumulate), strict=False))
        self.waiting += time.monotonic() - began
        total = progress.step + self.budget.steps_left(progress)
        self.rate = learning_rate(progress.step, total, self.budget.steps_per_epoch, self.peak_rate, settings)
        self.meter.add(self.stepper.step(progress.step, numbered, self.rate), list(numbered.values()))
        progress.step += 1
        progress.batches += self.budget.batches_per_step
        self.busy += time.monotonic() - began

    def _between_steps(self, monitor: Monitor | None, ends_epoch: int, stopping: bool) -> None:
        progress, intervals = self.progress, self.intervals

        def due(every: int | None) -> bool:
            return bool(every and progress.step % every == 0)

        left = self.budget.steps_left(progress)
        overdue = progress.seconds - self.saved_at >= 60 * (intervals.checkpoint_minutes or math.inf)
        log = due(intervals.log_every) or progress.step == 1 or not left
        save = due(intervals.checkpoint_every) or ends_epoch or overdue
        validate = due(intervals.validate_every)
        if log or save or validate or stopping:
            began = time.monotonic()
            self.meter.settle(progress)
            self.busy += time.monotonic() - began  # the device was still at work
        if log:
            self._report(monitor)
        if save:
            self.saved_at = progress.seconds
        if not monitor or not left:
            return
        monitor.advance(progress, left)
        if ends_epoch:
            monitor.histograms(progress)
        if validate:
            monitor.validate(progress)
        # In a streak of skipped steps, keep-N would push the good checkpoints out.
        if stopping or (save and not progress.streak):
            monitor.save(progress, self.state_dict(), ends_epoch)

    def _report(self, monitor: Monitor | None) -> None:
        busy, waiting, self.busy, self.waiting = self.busy, self.waiting, 0.0, 0.0
        figures, step_losses, windows = self.meter.report()
        if not monitor:
            return
        norms = zip(self.stepper.modules, self.meter.gradient_norms, strict=False)
        figures |= {f"gradient.{module}": norm for module, norm in norms}
        figures |= {
            "optim.learning_rate": self.rate,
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
