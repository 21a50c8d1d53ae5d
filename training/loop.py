"""The training loop. Every rank runs it; only rank 0 has a monitor."""

import bisect
import itertools
import logging
import math
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass

import torch
from torch import Tensor

from cpc_speech.configs.schema import Intervals
from cpc_speech.data.loader import Batch, WindowReader, load_batches
from cpc_speech.data.plan import BatchPlan, WindowShape
from cpc_speech.data.sample import draw_batches
from cpc_speech.training.meter import Meter
from cpc_speech.training.monitor import Monitor
from cpc_speech.training.ranks import Ranks
from cpc_speech.training.schedule import Budget, learning_rate, linear_rate
from cpc_speech.training.signals import Stopped, StopRequest
from cpc_speech.training.state import TrainingState
from cpc_speech.training.stepper import Stepper

log = logging.getLogger("cpc")
SECONDS_BETWEEN_EPOCHS = 30  # on a GPU, the least between checkpoints and histograms of short epochs


@dataclass
class Trainer:
    state: TrainingState
    stepper: Stepper
    plan: BatchPlan
    reader: WindowReader
    meter: Meter
    budget: Budget
    intervals: Intervals
    ranks: Ranks
    peak_rate: float
    workers: int
    rate: float = 0.0  # of the latest step
    saved_at: float = 0.0
    busy: float = 0.0  # seconds of steps since the last report
    waiting: float = 0.0  # the part of them spent waiting for data

    def train(self, monitor: Monitor | None, stop: StopRequest) -> None:
        state, progress, budget, ranks = self.state, self.state.progress, self.budget, self.ranks
        if monitor:
            monitor.begin(budget, ranks.size)
        started, self.saved_at = time.monotonic() - progress.seconds, progress.seconds
        signal = 0.0
        with closing(self._batches()) as batches:
            while budget.steps_left(progress) and not signal:
                epoch = budget.epoch(progress)
                self._enter_phase()
                self._step(batches)
                clock = time.monotonic() - started if ranks.rank == 0 else 0
                signal, progress.seconds = ranks.agree(stop.number, clock)
                state.ends_epoch = budget.epoch(progress) if budget.epoch(progress) > epoch else 0
                self._between_steps(monitor, stopping=bool(signal))

        finished = not budget.steps_left(progress)
        if monitor and finished:
            monitor.finish()
        ranks.disconnect()
        if not finished:
            raise Stopped(int(signal))

    def _enter_phase(self) -> None:
        progress, objective = self.state.progress, self.stepper.objective
        ends, done = objective.phase_ends(), self.budget.share_done(progress)
        phase = max(bisect.bisect(ends[:-1], done), 0 if progress.step else objective.first_phase())
        if phase > progress.phase:
            log.info("Phase %d of %d begins at step %d.", phase + 1, len(ends), progress.step)
            self.stepper.begin_phase(
                phase, self._sample, progress.batches * max(self.plan.batch_sizes.values())
            )
            progress.phase, progress.phase_began = phase, progress.step

    def _sample(self, count: int, samples: int) -> Iterator[Tensor]:
        shape = WindowShape(-(-samples // self.plan.hop) * self.plan.hop, self.plan.hop, 0, 0)
        return (
            batch.audio.to(self.stepper.hardware.device) for batch in draw_batches(self.reader, shape, count)
        )

    def _learning_rate(self) -> float:
        progress, settings, budget = self.state.progress, self.stepper.settings, self.budget
        if settings.schedule != "linear":
            total = progress.step + budget.steps_left(progress)
            return learning_rate(progress.step, total, budget.steps_per_epoch, self.peak_rate, settings)
        start, end = [0, *self.stepper.objective.phase_ends()][progress.phase : progress.phase + 2]
        done = (budget.share_done(progress) - start) / (end - start)
        return linear_rate(progress.step - progress.phase_began, done, self.peak_rate, settings)

    def _numbers(self) -> Iterator[int]:
        """Of this rank's batches, from the present position on."""
        return itertools.count(self.state.progress.batches + self.ranks.rank, self.ranks.size)

    def _batches(self) -> Generator[Batch, None, None]:
        planned = (self.plan[number] for number in self._numbers())
        return load_batches(self.reader, planned, self.workers, self.stepper.hardware.device.type == "cuda")

    def _step(self, batches: Iterator[Batch]) -> None:
        progress, settings, began = self.state.progress, self.stepper.settings, time.monotonic()
        numbered = dict(zip(self._numbers(), itertools.islice(batches, settings.accumulate), strict=False))
        self.waiting += time.monotonic() - began
        self.rate = self._learning_rate()
        self.meter.add(self.stepper.step(progress.step, numbered, self.rate), list(numbered.values()))
        progress.step += 1
        progress.batches += self.budget.batches_per_step
        self.busy += time.monotonic() - began

    def _between_steps(self, monitor: Monitor | None, stopping: bool) -> None:
        progress, intervals, ends_epoch = self.state.progress, self.intervals, self.state.ends_epoch

        def due(every: int | None) -> bool:
            return bool(every and progress.step % every == 0)

        left = self.budget.steps_left(progress)
        if (
            self.stepper.hardware.device.type != "cpu"
            and progress.seconds - self.saved_at < SECONDS_BETWEEN_EPOCHS
        ):
            ends_epoch = 0
        overdue = progress.seconds - self.saved_at >= 60 * (intervals.checkpoint_minutes or math.inf)
        report = due(intervals.log_every) or progress.step == 1 or not left
        save = due(intervals.checkpoint_every) or ends_epoch or overdue
        validate = due(intervals.validate_every)
        if report or save or validate or stopping:
            began = time.monotonic()
            self.meter.settle()
            self.busy += time.monotonic() - began  # the device was still at work
        if report:
            self._report(monitor)
        if save:
            self.saved_at = progress.seconds
        if not monitor or not left:
            return
        monitor.display.advance(progress.step, left)
        if ends_epoch:
            monitor.histograms()
        if validate:
            monitor.validate()
        # In a streak of skipped steps, keep-N would push the good checkpoints out.
        if stopping or (save and not progress.streak):
            monitor.save()

    def _report(self, monitor: Monitor | None) -> None:
        busy, waiting, self.busy, self.waiting = self.busy, self.waiting, 0.0, 0.0
        metrics, step_losses, windows = self.meter.report()
        if not monitor:
            return
        norms = zip(self.stepper.modules, self.meter.gradient_norms, strict=False)
        metrics |= {f"gradient.{module}": norm for module, norm in norms}
        metrics |= {
            "optim.learning_rate": self.rate,
            "optim.phase": self.state.progress.phase + 1,
            "data.bad_files": len(self.meter.bad_files.reasons),
            "optim.skipped_steps": self.state.progress.skipped,
            "speed.examples_per_second": windows / busy,
            "speed.data_wait_share": waiting / busy,
        }
        if self.stepper.scaler.is_enabled():
            metrics["optim.loss_scale"] = self.stepper.scaler.get_scale()
        if self.stepper.hardware.device.type == "cuda":
            metrics["memory.device_gb"] = torch.cuda.memory_reserved() / 1e9
        monitor.log(self.budget, metrics, step_losses)
