"""What rank 0 does between steps: validate, keep the best model, save, and tell the trackers."""

import logging
import math
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import psutil
import torch
from torch import nn

from cpc_speech.data.files import write_atomically
from cpc_speech.model.convolution import StridedConv
from cpc_speech.model.errors import InputError
from cpc_speech.model.storage import serialise_model
from cpc_speech.tracking.console import ProgressDisplay
from cpc_speech.tracking.tracker import Tracker
from cpc_speech.training.best import Best
from cpc_speech.training.checkpoints import Checkpoint, save_checkpoint
from cpc_speech.training.schedule import Budget, Progress
from cpc_speech.training.stepper import Stepper
from cpc_speech.validation.figures import clip_figure, tsne_figure
from cpc_speech.validation.health import diagnose
from cpc_speech.validation.held_out import Validator

log = logging.getLogger("cpc")


@dataclass
class Monitor:
    stepper: Stepper
    validator: Validator
    tracker: Tracker
    keep: int | None
    seen: np.ndarray
    identity: dict[str, Any]  # what a checkpoint says about the run that it belongs to
    display: ProgressDisplay = field(default_factory=ProgressDisplay)
    validated: int = -1
    figures: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.best = Best(self.tracker.folder / "best.safetensors", self.validator.settings.higher_is_better)

    def restore(self, checkpoint: Checkpoint) -> None:
        self.validated, self.figures = checkpoint["validated"], checkpoint["figures"]
        self.tracker.curves.restore(checkpoint["curves"])
        for name, series in checkpoint["curves"].items():
            for step, value in zip(series["steps"], series["values"], strict=True):
                self.tracker.mirror("scalars", step, {name: value})
        if (best := checkpoint["best"]) and best["step"]:
            self._keep_best(best["value"], best["step"], best["model"].numpy().tobytes(), best["figures"])

    def announce(
        self, progress: Progress, budget: Budget, batch_sizes: dict[int, int], processes: int
    ) -> None:
        counts = {name: sum(w.numel() for w in weights) for name, weights in self.stepper.modules.items()}
        device = self.stepper.hardware.describe()
        sizes = {str(samples): size for samples, size in batch_sizes.items()}
        self.tracker.info |= {
            "device": device,
            "processes": processes,
            "parameters": counts,
            "batch_sizes": sizes,
        }
        self.tracker.mirror("scalars", progress.step, {f"parameters.{name}": n for name, n in counts.items()})
        log.info(
            "Training %s parameters on %s, batch %s%s, until %s",
            f"{sum(counts.values()):,}",
            device,
            "/".join(map(str, sorted(set(sizes.values())))),
            f" in each of {processes} processes" if processes > 1 else "",
            budget.describe(),
        )

    def advance(self, progress: Progress, steps_left: float) -> None:
        self.display.advance(progress.step, steps_left)

    def log(
        self, progress: Progress, budget: Budget, figures: dict[str, float], losses: dict[int, float]
    ) -> None:
        for step, loss in losses.items():
            self.tracker.mirror("scalars", step, {"loss.train_step": loss})
        self.tracker.metrics(
            progress.step, figures | {"memory.host_gb": psutil.Process().memory_info().rss / 1e9}
        )
        self.tracker.info |= {"step": progress.step}
        self.display.show(
            progress.step,
            budget.steps_left(progress),
            f"epoch {progress.batches / budget.batches_per_epoch:.2f}, "
            f"loss {figures.get('loss.train', math.nan):.3f}, "
            f"{figures['speed.examples_per_second']:,.1f} examples/s"
            + (f", {progress.skipped} steps skipped as not finite" if progress.skipped else ""),
        )

    def validate(self, progress: Progress) -> None:
        began, step, learner = time.monotonic(), progress.step, self.stepper.result
        self.stepper.hardware.seed(0)  # the same negatives every time; each step seeds itself
        report = self.validator(learner, self.stepper.hardware.autocast)
        self.validated, self.figures = step, report.figures
        log.info("Held out at step %d: %s", step, report.describe())
        if problem := diagnose(report.figures, step):
            log.warning(problem)
        if step and self.best.is_beaten_by(value := report.figures[self.validator.settings.best]):
            self._keep_best(value, step, self._model_file(step), report.figures)

        if self.validator.settings.figures and np.isfinite(report.embeddings).all():
            self.tracker.mirror("embeddings", step, report.embeddings, report.speakers)
            self.tracker.figure(step, "TSNE", tsne_figure(report.embeddings, report.speakers, f"step {step}"))
            for number, clip in enumerate(self.validator.clips(learner)):
                self.tracker.mirror("figure", step, f"Clips/{number}", clip_figure(clip))
                self.tracker.mirror("audio", step, f"Clips/{number}_audio", clip.audio)
        self.tracker.metrics(step, report.figures | {"speed.validation_seconds": time.monotonic() - began})

    def _keep_best(self, value: float, step: int, model: bytes, figures: dict[str, float]) -> None:
        self.best.replace(value, step, model)
        headline = ("loss.valid", "accuracy.valid", "speaker.accuracy")
        self.tracker.set_results({name: figures[name] for name in headline if name in figures})
        self.tracker.info["best_step"] = step

    def histograms(self, progress: Progress) -> None:
        modules = list(self.stepper.learner.model.modules())
        convolutions = [module for module in modules if isinstance(module, StridedConv)]
        weights = {f"Conv/weights-{number}": conv.weight for number, conv in enumerate(convolutions)}
        for module in modules:
            if isinstance(module, nn.RNNBase):
                weights |= {f"{type(module).__name__}/{name}": w for name, w in module.named_parameters()}
        named = {id(weight) for weight in weights.values()}
        for name, weight in self.stepper.learner.model.named_parameters():
            if weight.ndim > 1 and id(weight) not in named:
                weights[f"Linear/{name}"] = weight
        for tag, weight in weights.items():
            self.tracker.mirror("histogram", progress.step, tag, weight.numpy(force=True))
            if weight.grad is not None:
                self.tracker.mirror(
                    "histogram", progress.step, f"Gradients/{tag}", weight.grad.numpy(force=True)
                )

    def save(self, progress: Progress, state: dict[str, Any], ends_epoch: int) -> None:
        save_checkpoint(self.tracker.folder, progress.step, state | self._own_state(ends_epoch), self.keep)
        write_atomically(self.tracker.folder / "last.safetensors", self._model_file(progress.step))

    def _model_file(self, step: int) -> bytes:
        self.stepper.clear_gradients()  # makes room, so that saving does not raise the peak
        return serialise_model(self.stepper.result, step, self.seen)

    def _own_state(self, ends_epoch: int) -> dict[str, Any]:
        best = self.best.state_dict()
        return self.identity | {
            "ends_epoch": ends_epoch,
            "best": best and best | {"figures": self.tracker.results},
            "validated": self.validated,
            "figures": self.figures,
            "curves": self.tracker.curves.to_json(),
            "seen": torch.tensor(self.seen),
        }

    def finish(self, progress: Progress, state: dict[str, Any], ends_epoch: int) -> None:
        self.display.close()
        self.histograms(progress)
        if self.validated != progress.step:
            self.validate(progress)
        if progress.streak == progress.step or not math.isfinite(self.figures["loss.valid"]):
            raise InputError("the run ended with a loss that is not finite. Try a lower learning_rate")
        self.save(progress, state, ends_epoch)
        self.tracker.mirror("model", self.best.path)
        log.info("Best %s: %.4f at step %d", self.validator.settings.best, self.best.value, self.best.step)
        log.info(
            "Results are in %s: best.safetensors, last.safetensors, metrics.json, tensorboard/",
            self.tracker.folder,
        )

    def close(self) -> None:
        self.display.close()
        self.best.close()
