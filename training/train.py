"""Training as a library call: build, restore, step."""

import logging
import secrets
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
import torch

from cpc_speech.configs.schema import Config
from cpc_speech.configs.training import Intervals, Limits
from cpc_speech.data.batches.loader import WindowReader
from cpc_speech.data.silence import check_not_silent
from cpc_speech.data.system.files import write_atomically
from cpc_speech.data.system.locks import check_writable
from cpc_speech.model.bundle import Model, NetworkClasses, classes_by_part
from cpc_speech.model.errors import InputError
from cpc_speech.model.objectives.base import Objective
from cpc_speech.model.storage import ModelFile, check_size, parse_model_file, read_model_file
from cpc_speech.tracking.records import RunRecord, find_parent, locate
from cpc_speech.tracking.tracker import Tracker
from cpc_speech.training.loop.clock import Clock, parse_readings
from cpc_speech.training.loop.meter import Meter
from cpc_speech.training.loop.monitor import Monitor
from cpc_speech.training.loop.schedule import Progress
from cpc_speech.training.loop.sequence import stage_to_repeat
from cpc_speech.training.loop.state import TrainingState, as_tensor
from cpc_speech.training.loop.trainer import Trainer
from cpc_speech.training.planning import Plan, check_config, plan_run
from cpc_speech.training.plugins import load_plugins
from cpc_speech.training.process.hardware import choose_hardware
from cpc_speech.training.process.ranks import Ranks
from cpc_speech.training.process.signals import Stopped, StopRequest
from cpc_speech.training.rerun import record_conditions, record_steps
from cpc_speech.training.setup import RunningStage, StageSetup, make_augmenter, worker_count
from cpc_speech.training.step.memory import check_measurable

log = logging.getLogger("cpc")


@dataclass(frozen=True)
class Trained:
    """The best model."""

    model: Model
    step: int
    metrics: dict[str, float]


class Training:
    """Building one does all that can be refused, and writes nothing but caches."""

    def __init__(
        self,
        config: Config,
        parent: RunRecord | None,
        objective: type[Objective] | None = None,
        network: NetworkClasses = None,
    ) -> None:
        ranks = Ranks()
        state = None
        if parent and ranks.rank == 0:
            state = TrainingState.restore(parent.lineage(), config.start_epoch)
        seed = secrets.randbelow(10**9) if config.seed is None else config.seed
        config, state, seed = ranks.share((config.model_copy(update={"seed": seed}), state, seed))
        hardware = choose_hardware(
            config.device, config.precision, ranks.local_rank, config.optim.cuda_graphs
        )
        if config.batch_size == "auto" and not config.label and not state:
            check_measurable(hardware)

        plugins = load_plugins(config, objective, network)
        if state:
            plugins.check_resumed(state.config.get("custom", {}), state.sources)
        classes = classes_by_part(plugins.networks)
        objective = plugins.objective
        start = _read_start(config, state, list(classes.values()))
        parts = start.model if start else Model()
        check_config(config, classes, objective, parts)

        legacy_corpus = state is not None and state.legacy_corpus
        with ranks.one_per_node_first():
            plan = plan_run(config, classes, objective, parts, hardware, legacy_corpus)
            fingerprints = _checked_fingerprints(plan, state)
            if not state:
                check_not_silent(plan.split)
                _check_first_stage(plan, parts)
            reader = WindowReader(plan.split.train, config.data)
            if plan.teacher_cache:
                plan.teacher_cache.fill()
        if any(theirs != fingerprints for theirs in ranks.gather(fingerprints)):
            raise InputError("the ranks see different corpora")

        recorded = record_conditions(config, fingerprints, hardware.precision)
        config = config.model_copy(update={"custom": plugins.custom, "recorded": recorded})
        augment = make_augmenter(config, hardware, seed, legacy_corpus)
        setup = StageSetup(config, plan, classes, reader, augment, hardware, ranks, seed)
        if state:
            running = _resume(setup, state, parent)
        else:
            state = _new_state(plan, fingerprints, start)
            running = setup.begin(plan.stages[plan.first], state)
        plan.bad_files.reasons |= state.bad_files
        state.bad_files = plan.bad_files.reasons
        state.config = config.model_dump()
        state.sources = plugins.digests

        self.plugins = plugins
        self.config = config
        self.start = None if start is None or parent else {"step": start.step, "sha256": start.digest}
        self.state = state
        meter = Meter(state, ranks, plan.bad_files, config.optim.max_skipped)
        workers = worker_count(config.num_workers, hardware)
        self.trainer = Trainer(state, setup, running, meter, config.part(Intervals), workers, _clock(config))

    def run(self, folder: Path | None, tracker: Tracker) -> Trained:
        config = self.config
        state = self.state
        setup = self.trainer.setup
        monitor = None
        if setup.ranks.rank == 0:
            keep = config.keep_checkpoints
            monitor = Monitor(
                state, setup.plan.stages, config.validation, tracker, folder, keep, setup.ranks.size
            )
            if self.start:
                tracker.info({"start": self.start})
            if folder:
                write_atomically(folder / "held_out.tsv", setup.plan.split.listing())
                if setup.plan.phone_test:
                    write_atomically(folder / "phone_sample.tsv", setup.plan.phone_test.listing())
                for source in self.plugins.save(folder):
                    tracker.artifact(source)
        try:
            with StopRequest() as stop:
                self.trainer.train(monitor, stop)
        except Stopped:
            advice = f" To go on: resume={folder}" if folder else ""
            log.info("Stopped at step %d.%s", state.progress.step, advice)
            raise
        finally:
            if monitor:
                monitor.display.close()
        if monitor and folder:
            record_steps(folder, state.progress)
        assert state.best
        return Trained(setup.read(state.best.model).model, state.best.step, state.best.metrics)


def _clock(config: Config) -> Clock | None:
    if not config.max_minutes:
        return None
    readings = config.recorded.clock
    return Clock(60 * config.max_minutes, parse_readings(readings) if readings else None)


def _read_start(config: Config, state: TrainingState | None, classes: NetworkClasses) -> ModelFile | None:
    """The parts that the run has before its present stage."""
    if state:
        return None if state.model is None else parse_model_file(state.model.numpy().tobytes(), classes)
    if not config.start:
        return None
    start = read_model_file(locate(config.start, config.log_dir), classes)
    log.info("Starting from %s (step %d, sha256 %s)", config.start, start.step, start.digest[:12])
    return start


def _checked_fingerprints(plan: Plan, state: TrainingState | None) -> dict[str, str]:
    fingerprints = plan.fingerprints()
    for name, fingerprint in fingerprints.items():
        if state and fingerprint != state.fingerprints[name]:
            what = "frames" if name in ("teacher", "checkpoint") else "utterances"
            raise InputError(f"{name} has changed since the run that is resumed: its {what} differ")
    return fingerprints


def _check_first_stage(plan: Plan, parts: Model) -> None:
    """An objective can be too large, or not fit the model that the run starts from."""
    first = plan.stages[0]
    if parts.networks:
        for stage in plan.stages:
            if stage.gives_main_scores:
                stage.network(parts)
    else:
        check_size(lambda: first.objective(parts))


def _new_state(plan: Plan, fingerprints: dict[str, str], start: ModelFile | None) -> TrainingState:
    seen = np.union1d(plan.split.seen, start.seen) if start else plan.split.seen
    model = as_tensor(start.serialise()) if start else None
    return TrainingState({}, fingerprints, torch.tensor(seen), {}, Progress(readings={}), model)


def _resume(setup: StageSetup, state: TrainingState, parent: RunRecord | None) -> RunningStage:
    running = setup.resume(state)
    progress = state.progress
    if parent and parent.is_complete and not running.budget.steps_left(progress):
        raise InputError(
            f"run {parent.folder.name} has reached {running.budget.describe()}: raise that limit"
        )
    earlier_limits = Limits(**{name: state.config[name] for name in Limits.model_fields})
    if earlier_limits != running.budget.limits:
        progress.readings = None
    if name := stage_to_repeat(setup.plan.stages, progress, running.budget, earlier_limits):
        log.info("The raised limit pays for the stages from %s on again: the run goes back to it.", name)
        progress.go_back_to = name
    return running


def train(
    config: Config,
    folder: str | PathLike[str] | None = None,
    tracker: Tracker | None = None,
    objective: type[Objective] | None = None,
    network: NetworkClasses = None,
) -> Trained:
    """Train without Sacred. Checkpoints and model files go to `folder`, which `resume` then takes."""
    parent = find_parent(config.resume, config.job, config.log_dir)
    path = Path(folder) if folder else None
    if path:
        check_writable(path, "folder")
        is_parents = parent and path.exists() and parent.folder.samefile(path)
        if any(path.glob("*.safetensors")) and not is_parents:
            raise InputError(f"{path} holds another run: choose another folder, or set resume to it")
    with torch.random.fork_rng(devices=[]):
        training = Training(config, parent, objective, network)
        if path and training.trainer.setup.ranks.rank == 0:
            path.mkdir(parents=True, exist_ok=True)
            write_atomically(path / "config.json", training.config.model_dump_json(indent=2).encode())
        return training.run(path, tracker or Tracker())
