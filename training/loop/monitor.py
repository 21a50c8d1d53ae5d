"""What rank 0 does between steps: validate, keep the best model, save, and tell the tracker."""

import logging
import math
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import psutil
from torch import nn

from cpc_speech.configs.training import ValidationSettings
from cpc_speech.data.system.files import write_atomically
from cpc_speech.model.errors import InputError
from cpc_speech.model.layers.convolution import StridedConv
from cpc_speech.tracking.console import ProgressDisplay
from cpc_speech.tracking.tracker import HEADLINES, STEP_LOSS, Tracker
from cpc_speech.training.loop.state import Best, TrainingState, as_tensor
from cpc_speech.training.setup import RunningStage
from cpc_speech.training.stages import Stage
from cpc_speech.validation.figures import clip_figure, tsne_figure
from cpc_speech.validation.health import diagnose
from cpc_speech.validation.held_out import describe

log = logging.getLogger("cpc")


@dataclass
class Monitor:
    state: TrainingState
    stages: list[Stage]
    settings: ValidationSettings
    tracker: Tracker
    folder: Path | None  # None saves nothing
    keep: int | None
    processes: int
    display: ProgressDisplay = field(default_factory=ProgressDisplay)
    running: RunningStage = field(init=False)

    def begin(self, running: RunningStage) -> None:
        state = self.state
        for name, points in state.curves.series.items():  # of the run that this one continues
            for step, value, _ in points:
                self.tracker.metrics(step, {name: value})
        if state.best:
            self._keep(state.best)
        self.begin_stage(running)
        if not state.progress.step:
            self.validate(draw=False)

    def begin_stage(self, running: RunningStage) -> None:
        self.running = running
        self.display.close()  # the time left goes by this stage's pace alone
        progress = self.state.progress
        groups = running.stepper.optimiser.groups
        counts = {name: sum(weight.numel() for weight in weights) for name, weights in groups.items()}
        device = running.stepper.hardware.describe(running.replicas)
        sizes = {str(samples): size for samples, size in self.state.batch_sizes.items()}
        self.tracker.info(
            {"device": device, "processes": self.processes, "parameters": counts, "batch_sizes": sizes}
        )
        if len(self.stages) > 1:
            log.info(
                "Stage %d of %d, %s, from step %d.",
                running.number,
                len(self.stages),
                progress.stage,
                progress.step,
            )
        log.info(
            "Training %s parameters on %s, batch %s%s, until %s",
            f"{sum(counts.values()):,}",
            device,
            "/".join(map(str, sorted(set(sizes.values())))),
            f" in each of {self.processes} processes" if self.processes > 1 else "",
            running.budget.describe(),
        )
        if not progress.steps_in_stage:
            self._record(progress.step, {f"parameters.{name}": count for name, count in counts.items()})

    def _record(self, step: int, metrics: dict[str, float]) -> None:
        self.state.curves.add(step, metrics)
        self.tracker.metrics(step, metrics)

    def log(self, metrics: dict[str, float], losses: dict[int, float]) -> None:
        progress = self.state.progress
        budget = self.running.budget
        for step, loss in losses.items():
            self._record(step, {STEP_LOSS: loss})
        self._record(progress.step, metrics | {"memory.host_gb": psutil.Process().memory_info().rss / 1e9})
        self.tracker.info({"step": progress.step})
        facts = [
            f"epoch {budget.epochs(progress):.2f}",
            f"loss {metrics.get('loss.train', math.nan):.3f}",
            f"{metrics['speed.examples_per_second']:,.1f} examples/s",
        ]
        if progress.skipped:
            facts.append(f"{progress.skipped} steps skipped as not finite")
        self.display.show(progress.step, budget.steps_left(progress), ", ".join(facts))

    def validate(self, draw: bool, ends_stage: bool = False) -> None:
        began = time.monotonic()
        state = self.state
        progress = state.progress
        stepper = self.running.stepper
        self.running.fit_whitening()
        stepper.hardware.seed(0)  # the same negatives every time; each step seeds itself
        # A later stage is validated after its first step to show where it starts. That is no trained model.
        is_at_start = progress.steps_in_stage == (1 if progress.began.step else 0) and not ends_stage
        state.metrics = self.running.validator(
            stepper.result, with_phones=not (is_at_start and progress.step)
        )
        state.validated = progress.step
        log.info("Held out at step %d: %s", progress.step, describe(state.metrics))
        if problem := diagnose(state.metrics, progress.steps_in_stage):
            log.warning(problem)
        criterion = self._criterion()
        if not is_at_start:
            self._keep_if_best(criterion)
        if draw and self.settings.figures and self.running.stage.tests_speakers:
            self._draw(progress.step)
        self._record(progress.step, state.metrics | {"speed.validation_seconds": time.monotonic() - began})

    def _criterion(self) -> ValidationSettings:
        """A later stage that lacks the chosen metric goes by its own loss."""
        metrics = self.state.metrics
        if self.settings.best in metrics:
            return self.settings
        if not self.state.progress.began.step:
            raise InputError(f"validation.best={self.settings.best} is not among {', '.join(metrics)}")
        return ValidationSettings()

    def _best_of_stage(self) -> Best | None:
        """As a rule, losses of different stages do not compare."""
        best = self.state.best
        if self.running.stage.competes_with_earlier:
            return best
        return best if best and best.stage_began == self.state.progress.began.step else None

    def _keep_if_best(self, criterion: ValidationSettings) -> None:
        state = self.state
        stage = self.running.stage
        rival = self._best_of_stage()
        value = state.metrics[criterion.best]
        if rival and value == rival.value:  # as error rates on a small held-out set often are
            is_better = state.metrics["loss.valid"] < rival.metrics["loss.valid"]
        else:
            is_better = criterion.prefers(value, rival.value if rival else None)
        if not is_better:
            return
        metrics = state.metrics
        objective = stage.kind
        if state.best and state.best.objective != stage.kind and not stage.gives_main_scores:
            metrics = state.best.metrics | {
                name: x for name, x in metrics.items() if name.startswith("speaker.")
            }
            objective = state.best.objective
        model = as_tensor(self.running.model_file(state))
        self._keep(Best(value, state.progress.step, metrics, model, state.progress.began.step, objective))

    def _keep(self, best: Best) -> None:
        self.state.best = best
        if self.folder:
            write_atomically(self.folder / "best.safetensors", best.model.numpy().data)
        self.tracker.results({name: best.metrics[name] for name in HEADLINES if name in best.metrics})
        self.tracker.info({"best_step": best.step, "best_objective": best.objective})

    def _draw(self, step: int) -> None:
        validator = self.running.validator
        objective = self.running.stepper.result
        embeddings, speakers = validator.embeddings(objective)
        if np.isfinite(embeddings).all():
            self.tracker.embeddings(step, embeddings, speakers)
            self.tracker.figure(step, "TSNE", tsne_figure(embeddings, speakers, f"step {step}"))
            for number, clip in enumerate(validator.clips(objective)):
                self.tracker.figure(step, f"Clips/{number}", clip_figure(clip))
                self.tracker.audio(step, f"Clips/{number}_audio", clip.audio)

    def histograms(self) -> None:
        network = self.running.stepper.objective.model
        convolutions = [module for module in network.modules() if isinstance(module, StridedConv)]
        weights = {f"Conv/weights-{number}": conv.weight for number, conv in enumerate(convolutions)}
        for module in network.modules():
            if isinstance(module, nn.RNNBase):
                weights |= {f"{type(module).__name__}/{name}": w for name, w in module.named_parameters()}
        named = set(weights.values())
        weights |= {
            f"Linear/{name}": w for name, w in network.named_parameters() if w.ndim > 1 and w not in named
        }
        step = self.state.progress.step
        prefix = "" if network.part == "cpc" else f"{network.part.capitalize()}/"
        for tag, weight in weights.items():
            self.tracker.histogram(step, prefix + tag, weight.numpy(force=True))
            if weight.grad is not None:
                self.tracker.histogram(step, f"Gradients/{prefix}{tag}", weight.grad.numpy(force=True))

    def save(self) -> None:
        if self.folder:
            self.running.fit_whitening()
            latest = self.running.model_file(self.state)
            filled = replace(self.state, stepper=self.running.stepper.state_dict(), latest=as_tensor(latest))
            filled.save(self.folder, self.keep)
            write_atomically(self.folder / "last.safetensors", latest)

    def end_stage(self, draw: bool) -> None:
        state = self.state
        progress = state.progress
        self.histograms()
        if state.validated != progress.step or not self._best_of_stage():
            self.validate(draw, ends_stage=True)
        took_no_step = progress.streak == progress.step
        if took_no_step or not self._best_of_stage() or not math.isfinite(state.metrics["loss.valid"]):
            raise InputError("the run ended with a loss that is not finite. Try a lower learning_rate")
        self.save()

    def finish(self) -> None:
        self.display.close()
        best = self.state.best
        assert best
        if untrained := self.stages[self.running.number :]:
            log.warning("The limit left no step for: %s.", ", ".join(stage.name for stage in untrained))
        name = self.settings.best if self.settings.best in best.metrics else "loss.valid"
        of_stage = f" in the stage {best.objective}" if len(self.stages) > 1 else f" at step {best.step}"
        log.info("Best %s: %.4f%s", name, best.metrics[name], of_stage)
        if self.folder:
            self.tracker.artifact(self.folder / "best.safetensors")
            log.info("Results are in %s: best.safetensors, last.safetensors and the records", self.folder)
