"""What rank 0 does between steps: validate, keep the best model, save, and tell the tracker."""

import logging
import math
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import nn

from cpc_speech.data.files import write_atomically
from cpc_speech.model.errors import InputError
from cpc_speech.model.layers.convolution import StridedConv
from cpc_speech.model.storage import serialise_model
from cpc_speech.tracking.console import ProgressDisplay
from cpc_speech.tracking.tracker import HEADLINES, STEP_LOSS, Tracker
from cpc_speech.training.schedule import Budget
from cpc_speech.training.state import Best, TrainingState
from cpc_speech.training.stepper import Stepper
from cpc_speech.validation.figures import clip_figure, tsne_figure
from cpc_speech.validation.health import diagnose
from cpc_speech.validation.held_out import LabelValidator, Validator

log = logging.getLogger("cpc")


@dataclass
class Monitor:
    state: TrainingState
    stepper: Stepper
    validator: Validator | LabelValidator
    tracker: Tracker
    folder: Path | None  # None saves nothing
    keep: int | None
    display: ProgressDisplay = field(default_factory=ProgressDisplay)

    def begin(self, budget: Budget, processes: int) -> None:
        state = self.state
        counts = {name: sum(w.numel() for w in weights) for name, weights in self.stepper.modules.items()}
        device = self.stepper.hardware.describe()
        sizes = {str(samples): size for samples, size in state.batch_sizes.items()}
        self.tracker.info(
            {"device": device, "processes": processes, "parameters": counts, "batch_sizes": sizes}
        )
        log.info(
            "Training %s parameters on %s, batch %s%s, until %s",
            f"{sum(counts.values()):,}",
            device,
            "/".join(map(str, sorted(set(sizes.values())))),
            f" in each of {processes} processes" if processes > 1 else "",
            budget.describe(),
        )
        for name, points in state.curves.series.items():  # of the run that this one continues
            for step, value, _ in points:
                self.tracker.metrics(step, {name: value})
        if state.best:
            self._keep(state.best)
        if not state.progress.step:
            self._record(0, {f"parameters.{name}": count for name, count in counts.items()})
            self.validate()

    def _record(self, step: int, metrics: dict[str, float]) -> None:
        self.state.curves.add(step, metrics)
        self.tracker.metrics(step, metrics)

    def log(self, budget: Budget, metrics: dict[str, float], losses: dict[int, float]) -> None:
        progress = self.state.progress
        for step, loss in losses.items():
            self._record(step, {STEP_LOSS: loss})
        self._record(progress.step, metrics | {"memory.host_gb": psutil.Process().memory_info().rss / 1e9})
        self.tracker.info({"step": progress.step})
        self.display.show(
            progress.step,
            budget.steps_left(progress),
            f"epoch {progress.batches / budget.batches_per_epoch:.2f}, "
            f"loss {metrics.get('loss.train', math.nan):.3f}, "
            f"{metrics['speed.examples_per_second']:,.1f} examples/s"
            + (f", {progress.skipped} steps skipped as not finite" if progress.skipped else ""),
        )

    def validate(self) -> None:
        began, state, settings = time.monotonic(), self.state, self.validator.settings
        step, objective = state.progress.step, self.stepper.result
        self.stepper.hardware.seed(0)  # the same negatives every time; each step seeds itself
        report = self.validator(objective, self.stepper.hardware.autocast)
        state.validated, state.metrics = step, report.metrics
        log.info("Held out at step %d: %s", step, report.describe())
        if problem := diagnose(report.metrics, step):
            log.warning(problem)
        if settings.best not in report.metrics:
            raise InputError(f"validation.best={settings.best} is not among {', '.join(report.metrics)}")
        # Losses of different phases do not compare, and a later phase builds on the one before.
        rival = state.best.value if state.best and state.best.phase == state.progress.phase else None
        if step and settings.prefers(value := report.metrics[settings.best], rival):
            model = torch.frombuffer(bytearray(self._model_file()), dtype=torch.uint8)
            self._keep(Best(value, step, report.metrics, model, state.progress.phase))

        if settings.figures and step and isinstance(self.validator, Validator):
            self._draw(self.validator, step)
        self._record(step, report.metrics | {"speed.validation_seconds": time.monotonic() - began})

    def _draw(self, validator: Validator, step: int) -> None:
        embeddings, speakers = validator.embeddings(self.stepper.result, self.stepper.hardware.autocast)
        if np.isfinite(embeddings).all():
            self.tracker.embeddings(step, embeddings, speakers)
            self.tracker.figure(step, "TSNE", tsne_figure(embeddings, speakers, f"step {step}"))
            for number, clip in enumerate(validator.clips(self.stepper.result)):
                self.tracker.figure(step, f"Clips/{number}", clip_figure(clip))
                self.tracker.audio(step, f"Clips/{number}_audio", clip.audio)

    def _keep(self, best: Best) -> None:
        self.state.best = best
        if self.folder:
            write_atomically(self.folder / "best.safetensors", best.model.numpy().data)
        self.tracker.results({name: best.metrics[name] for name in HEADLINES if name in best.metrics})
        self.tracker.info({"best_step": best.step})

    def histograms(self) -> None:
        model, step = self.stepper.objective.model, self.state.progress.step
        convolutions = [module for module in model.modules() if isinstance(module, StridedConv)]
        weights = {f"Conv/weights-{number}": conv.weight for number, conv in enumerate(convolutions)}
        for module in model.modules():
            if isinstance(module, nn.RNNBase):
                weights |= {f"{type(module).__name__}/{name}": w for name, w in module.named_parameters()}
        named = {id(weight) for weight in weights.values()}
        weights |= {
            f"Linear/{n}": w for n, w in model.named_parameters() if w.ndim > 1 and id(w) not in named
        }
        for tag, weight in weights.items():
            self.tracker.histogram(step, tag, weight.numpy(force=True))
            if weight.grad is not None:
                self.tracker.histogram(step, f"Gradients/{tag}", weight.grad.numpy(force=True))

    def save(self) -> None:
        if self.folder:
            replace(self.state, stepper=self.stepper.state_dict()).save(self.folder, self.keep)
            write_atomically(self.folder / "last.safetensors", self._model_file())

    def _model_file(self) -> bytes:
        self.stepper.clear_gradients()  # makes room, so that saving does not raise the peak
        return serialise_model(self.stepper.result, self.state.progress.step, self.state.seen.numpy())

    def finish(self) -> None:
        state, progress = self.state, self.state.progress
        self.display.close()
        self.histograms()
        if state.validated != progress.step or not state.best:
            self.validate()
        if (
            progress.streak == progress.step
            or not state.best
            or not math.isfinite(state.metrics["loss.valid"])
        ):
            raise InputError("the run ended with a loss that is not finite. Try a lower learning_rate")
        self.save()
        log.info("Best %s: %.4f at step %d", self.validator.settings.best, state.best.value, state.best.step)
        if self.folder:
            self.tracker.artifact(self.folder / "best.safetensors")
            log.info("Results are in %s: best.safetensors, last.safetensors and the records", self.folder)
