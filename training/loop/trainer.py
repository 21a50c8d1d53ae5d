"""The training loop. Every rank runs it; only rank 0 has a monitor."""

import itertools
import math
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field

import torch

from cpc_speech.configs.training import Intervals
from cpc_speech.data.batches.loader import load_batches, workers_that_fit
from cpc_speech.training.loop.clock import Clock
from cpc_speech.training.loop.meter import Meter
from cpc_speech.training.loop.monitor import Monitor
from cpc_speech.training.loop.schedule import learning_rate
from cpc_speech.training.loop.sequence import next_stage
from cpc_speech.training.loop.state import TrainingState
from cpc_speech.training.process.launch import own_place
from cpc_speech.training.process.signals import Stopped, StopRequest
from cpc_speech.training.setup import RunningStage, StageSetup
from cpc_speech.training.stages import Stage
from cpc_speech.training.step.replicas import Batch, Replicas
from cpc_speech.validation.threads import torch_threads

LOG_EVERY_ON_CPU = 20
LOG_EVERY_ON_GPU = 200
SECONDS_BETWEEN_EPOCHS = 30  # on a GPU, the least between checkpoints and histograms of short epochs
VALIDATIONS_PER_STAGE = 10
LONGEST_VALIDATION_GAP = 5000  # steps
VALIDATION_SHARE = 0.05  # of the time, at most
BYTES_PER_SAMPLE = 6  # of a loaded batch, with a teacher's frames
FORWARD_SHARE = 0.4  # of a training step's time, which validating the same audio takes


@dataclass
class Trainer:
    state: TrainingState
    setup: StageSetup
    running: RunningStage
    meter: Meter
    intervals: Intervals
    workers: int
    clock: Clock | None  # under a time limit
    threads: int = field(default_factory=torch.get_num_threads)  # replicas take them while they run
    rate: float = 0.0  # of the latest step
    clock_origin: float = 0.0  # when the run would have begun, had it never stopped
    elapsed: float = 0.0  # since then, really
    saved_at: float = 0.0
    busy: float = 0.0  # seconds of steps since the last report
    waiting: float = 0.0  # the part of them spent waiting for data

    def train(self, monitor: Monitor | None, stop: StopRequest) -> None:
        state = self.state
        ranks = self.setup.ranks
        if monitor:
            monitor.begin(self.running)
        self.clock_origin = time.monotonic() - state.progress.seconds
        self.saved_at = state.progress.seconds
        while True:
            signal = self._train_stage(monitor, stop)
            if signal and self._steps_left():
                ranks.disconnect()
                raise Stopped(signal)
            following = self._next_stage()
            if monitor:
                monitor.end_stage(draw=not following or following.part != self.running.stage.part)
            state.best = ranks.share(state.best)
            if not following:
                break
            self._begin(following, monitor)
        if monitor:
            monitor.finish()
        ranks.disconnect()

    def _begin(self, stage: Stage, monitor: Monitor | None) -> None:
        """It builds on the best model of the stage before."""
        assert self.state.best
        self.state.model = self.state.best.model
        self.running = self.setup.begin(stage, self.state)
        if monitor:
            monitor.begin_stage(self.running)

    def _steps_left(self) -> float:
        return self.running.budget.steps_left(self.state.progress)

    def _steps_left_in_stage(self) -> float:
        return self.running.budget.steps_left(self.state.progress, self.running.portion)

    def _next_stage(self) -> Stage | None:
        return next_stage(
            self.setup.plan.stages, self.state.progress, self.running.budget, self.running.portion
        )

    def _stage_is_over(self) -> bool:
        has_begun = self.state.progress.steps_in_stage > 0
        return has_begun and (not self._steps_left() or self._next_stage() is not None)

    def _train_stage(self, monitor: Monitor | None, stop: StopRequest) -> int:
        """Until the stage is over or a signal comes. Returns the signal's number, or 0."""
        state = self.state
        ranks = self.setup.ranks
        running = self.running
        budget = running.budget
        signal = 0.0
        with (
            Replicas(running.stepper, running.reader, running.replicas) as replicas,
            closing(self._batches()) as batches,
        ):
            while not signal and not self._stage_is_over():
                epochs_before = int(budget.epochs(state.progress))
                self._step(replicas, batches)
                clock = time.monotonic() - self.clock_origin if ranks.rank == 0 else 0
                signal, self.elapsed = ranks.agree(stop.number, clock)
                if self.clock:
                    self.clock.advance(state.progress, self.elapsed, running.portion)
                else:
                    state.progress.seconds = self.elapsed
                epochs = int(budget.epochs(state.progress))
                state.ends_epoch = epochs if epochs > epochs_before else 0
                self._between_steps(monitor, stopping=bool(signal))
        return int(signal)

    def _batch_numbers(self) -> Iterator[int]:
        """This rank's, from the present position on."""
        ranks = self.setup.ranks
        return itertools.count(self.state.progress.batches + ranks.rank, ranks.size)

    def _batches(self) -> Generator[Batch, None, None]:
        running = self.running
        planned = (running.batch_plan[number] for number in self._batch_numbers())
        workers = workers_that_fit(
            self.workers, BYTES_PER_SAMPLE * self._batch_samples, own_place().local_size
        )
        if not workers and not self._is_on_cuda:
            return planned
        return load_batches(running.reader, planned, workers, pin=self._is_on_cuda)

    @property
    def _batch_samples(self) -> int:
        return max(size * samples for samples, size in self.state.batch_sizes.items())

    @property
    def _is_on_cuda(self) -> bool:
        return self.setup.hardware.device.type == "cuda"

    def _step(self, replicas: Replicas, batches: Iterator[Batch]) -> None:
        progress = self.state.progress
        running = self.running
        stage = running.stage
        began = time.monotonic()
        numbered = dict(
            zip(self._batch_numbers(), itertools.islice(batches, stage.optim.accumulate), strict=False)
        )
        self.waiting += time.monotonic() - began

        done = progress.steps_in_stage
        total = done + self._steps_left_in_stage()
        self.rate = learning_rate(
            done, total, running.budget.steps_per_epoch, stage.learning_rate, stage.optim
        )
        stepped = replicas.step(progress.step, numbered, self.rate)
        self.meter.add(stepped.outcome, stepped.windows, stepped.problems)
        self.waiting += stepped.waited
        progress.step += 1
        progress.steps_by_stage[stage.name] = progress.steps_by_stage.get(stage.name, 0) + 1
        progress.batches += running.budget.batches_per_step
        self.busy += time.monotonic() - began

    def _is_due(self, every: int | None) -> bool:
        return bool(every and self.state.progress.step % every == 0)

    def _validation_is_due(self) -> bool:
        if self.intervals.validate_every:
            return self._is_due(self.intervals.validate_every)
        progress = self.state.progress
        if progress.steps_in_stage == 1:  # where a later stage starts from; the first was validated at step 0
            return progress.step > 1
        # Counted in audio and not by the clock, so that a resumed run validates at the same steps.
        # Accumulated batches are left out, so that a process with two validates when two ranks with one do.
        running = self.running
        steps_of_audio = (
            running.validator.samples(running.stepper.objective, running.replicas) / self._batch_samples
        )
        shortest_gap = FORWARD_SHARE * steps_of_audio / VALIDATION_SHARE
        left = self._steps_left_in_stage()
        tenth = min((progress.steps_in_stage + left) / VALIDATIONS_PER_STAGE, LONGEST_VALIDATION_GAP)
        gap = max(shortest_gap, tenth)
        return progress.step - max(self.state.validated, progress.began.step) >= gap and left >= gap / 2

    def _between_steps(self, monitor: Monitor | None, stopping: bool) -> None:
        progress = self.state.progress
        intervals = self.intervals
        unsaved_seconds = self.elapsed - self.saved_at
        on_cpu = self.setup.hardware.device.type == "cpu"
        ends_epoch = self.state.ends_epoch and (on_cpu or unsaved_seconds >= SECONDS_BETWEEN_EPOCHS)
        is_overdue = unsaved_seconds >= 60 * (intervals.checkpoint_minutes or math.inf)
        is_over = self._stage_is_over()
        log_every = intervals.log_every or (LOG_EVERY_ON_GPU if self._is_on_cuda else LOG_EVERY_ON_CPU)

        report = self._is_due(log_every) or progress.step == 1 or is_over
        save = self._is_due(intervals.checkpoint_every) or ends_epoch or is_overdue
        validate = self._validation_is_due() and not is_over
        if validate:  # on every rank, so that all agree on when the next is due
            self.state.validated = progress.step
        if report or save or validate or stopping:
            began = time.monotonic()
            self.meter.settle()
            self.busy += time.monotonic() - began  # the device was still at work
        if report:
            self._report(monitor)
        if save or is_over:
            self.saved_at = self.elapsed
        if not monitor or not self._steps_left():
            return
        monitor.display.advance(progress.step, self._steps_left())
        if ends_epoch and not is_over:
            monitor.histograms()
        if validate:
            with torch_threads(self.threads):
                monitor.validate(draw=bool(intervals.validate_every))
        # In a streak of skipped steps, keep-N would push the good checkpoints out.
        if stopping or (save and not progress.streak and not is_over):
            monitor.save()

    def _report(self, monitor: Monitor | None) -> None:
        metrics, step_losses, windows = self.meter.report()
        stepper = self.running.stepper
        norms = zip(stepper.optimiser.groups, self.meter.gradient_norms, strict=False)
        metrics |= {f"gradient.{group}": norm for group, norm in norms}
        metrics |= {
            "optim.learning_rate": self.rate,
            "optim.stage": self.running.number,
            "data.bad_files": len(self.meter.bad_files.reasons),
            "optim.skipped_steps": self.state.progress.skipped,
            "speed.examples_per_second": windows / self.busy,
            "speed.data_wait_share": self.waiting / self.busy,
        }
        self.busy = self.waiting = 0.0
        if stepper.scaler.is_enabled():
            metrics["optim.loss_scale"] = stepper.scaler.get_scale()
        if self._is_on_cuda:
            metrics["memory.device_gb"] = torch.cuda.memory_reserved() / 1e9
        if monitor:
            monitor.log(metrics, step_losses)
