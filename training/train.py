"""Training as a library call: build, restore, step."""

import hashlib
import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path

import torch

from cpc_speech.configs.classes import import_class
from cpc_speech.configs.schema import Config, Intervals, Limits
from cpc_speech.data.files import write_atomically
from cpc_speech.data.loader import WindowReader
from cpc_speech.data.locks import check_writable
from cpc_speech.data.plan import BatchPlan
from cpc_speech.data.silence import check_not_silent
from cpc_speech.data.table import hash_texts
from cpc_speech.model.cpc import CPC
from cpc_speech.model.errors import InputError
from cpc_speech.model.objectives.base import Objective
from cpc_speech.model.objectives.infonce import Contrastive
from cpc_speech.model.objectives.refinement import Refinement
from cpc_speech.model.objectives.supervised import Supervised
from cpc_speech.model.storage import check_size, load_weights
from cpc_speech.tracking.records import RunRecord, find_parent
from cpc_speech.tracking.tracker import Tracker
from cpc_speech.training import setup
from cpc_speech.training.hardware import choose_hardware
from cpc_speech.training.loop import Trainer
from cpc_speech.training.memory import find_batch_sizes
from cpc_speech.training.meter import Meter
from cpc_speech.training.monitor import Monitor
from cpc_speech.training.ranks import Ranks
from cpc_speech.training.schedule import Budget
from cpc_speech.training.signals import Stopped, StopRequest
from cpc_speech.training.state import TrainingState
from cpc_speech.training.stepper import Stepper
from cpc_speech.validation.held_out import LabelValidator, Validator

log = logging.getLogger("cpc")


@dataclass(frozen=True)
class Trained:
    """The best model. On ranks other than 0, it is the last one, with no metrics."""

    model: CPC
    step: int
    metrics: dict[str, float]


class Training:
    """Building one does all that can be refused, and writes nothing but caches."""

    def __init__(
        self,
        config: Config,
        parent: RunRecord | None,
        objective: type[Objective] | None = None,
        network: type[CPC] | None = None,
    ) -> None:
        ranks = Ranks()
        state = (
            TrainingState.restore(parent.lineage(), config.start_epoch) if parent and not ranks.rank else None
        )
        seed = secrets.randbelow(10**9) if config.seed is None else config.seed
        config, state, seed = ranks.share((config.model_copy(update={"seed": seed}), state, seed))
        hardware = choose_hardware(
            config.device, config.precision, ranks.local_rank, config.optim.cuda_graphs
        )
        make_network = network or import_class(config.network, CPC) or CPC
        usual = Refinement if config.model.student_layers else Contrastive
        make_objective: Callable[..., Objective] = (
            objective or import_class(config.objective, Objective) or usual
        )
        check_size(lambda: make_objective(make_network(config.model), config.loss))

        legacy = state is not None and state.legacy_corpus
        with ranks.one_per_node_first():
            split, shape, vocabulary, bad_files = setup.read_data(config, legacy)
            reader = WindowReader(split.train, config.data, vocabulary)
        fingerprints = {"corpus": split.train.fingerprint(), "valid_corpus": split.valid.fingerprint()}
        if vocabulary:
            texts = [*reader.texts, *vocabulary.symbols]
            fingerprints["label"] = hashlib.sha256(hash_texts(texts).tobytes()).hexdigest()
            tuning = config.finetune if config.start else config.finetune.model_copy(update={"model_rate": 1})
            make_objective = partial(Supervised, task=tuning, vocabulary=vocabulary)
            log.info("Fine-tuning %s.", config.start or "from scratch, since no checkpoint is set")
        if state and (
            changed := [name for name in fingerprints if fingerprints[name] != state.fingerprints[name]]
        ):
            raise InputError(f"{changed[0]} has changed since the run that is resumed: its utterances differ")
        if any(theirs != fingerprints for theirs in ranks.gather(fingerprints)):
            raise InputError("the ranks see different corpora")

        hardware.seed(seed)
        task = make_objective(make_network(config.model), config.loss)
        augment = setup.make_augmenter(config, hardware, seed, legacy)
        if not state:
            check_not_silent(split)
            seen = torch.tensor(setup.initialise(task, config, split))
            windows = shape.windows_per_bucket(split.train.length)
            sizes = find_batch_sizes(config.batch_size, task, augment, hardware, windows, ranks)
            state = TrainingState({}, fingerprints, seen, sizes)
        stepper = Stepper(task.to(hardware.device), augment, config.optim, hardware, seed, ranks)
        if state.stepper:
            stepper.load_state_dict(state.stepper, state.progress.phase)
        bad_files.reasons |= state.bad_files
        state.config, state.stepper, state.bad_files = config.model_dump(), {}, bad_files.reasons

        together = setup.windows_together(min(state.batch_sizes.values()), config.model, config.loss)
        plan = BatchPlan(split.train, shape, state.batch_sizes, together, seed)
        budget = Budget(config.part(Limits), plan.batches_per_epoch, ranks.size * config.optim.accumulate)
        if parent and parent.is_complete and not budget.steps_left(state.progress):
            raise InputError(f"run {parent.folder.name} has reached {budget.describe()}: raise that limit")
        self.config, self.state, self.split = config, state, split
        self.trainer = Trainer(
            state,
            stepper,
            plan,
            reader,
            Meter(state, ranks, bad_files, config.optim.max_skipped),
            budget,
            config.part(Intervals).filled_in(on_gpu=hardware.device.type == "cuda"),
            ranks,
            config.learning_rate,
            setup.worker_count(config.num_workers, hardware),
        )
        self.validator: Validator | LabelValidator
        if vocabulary:
            self.validator = LabelValidator(
                WindowReader(split.valid, None, vocabulary), shape, config.validation
            )
        else:
            by_speaker = config.loss.negatives_from == "speaker"
            self.validator = Validator(
                split.train, split.valid, shape, config.validation, by_speaker, bad_files
            )

    def run(self, folder: Path | None, tracker: Tracker) -> Trained:
        state, stepper, monitor = self.state, self.trainer.stepper, None
        if self.trainer.ranks.rank == 0:
            monitor = Monitor(state, stepper, self.validator, tracker, folder, self.config.keep_checkpoints)
            if folder:
                write_atomically(folder / "held_out.tsv", self.split.listing())
        try:
            with StopRequest() as stop:
                self.trainer.train(monitor, stop)
        except Stopped:
            log.info(
                "Stopped at step %d.%s", state.progress.step, f" To go on: resume={folder}" * bool(folder)
            )
            raise
        finally:
            if monitor:
                monitor.display.close()
        model = stepper.result.model.eval()
        if not (monitor and state.best):
            return Trained(model, state.progress.step, {})
        load_weights(stepper.result, state.best.model.numpy().tobytes())
        return Trained(model, state.best.step, state.best.metrics)


def train(
    config: Config,
    folder: str | PathLike[str] | None = None,
    tracker: Tracker | None = None,
    objective: type[Objective] | None = None,
    network: type[CPC] | None = None,
) -> Trained:
    """Train without Sacred. Checkpoints and model files go to `folder`, which `resume` then takes."""
    parent, path = find_parent(config.resume, config.job, config.log_dir), Path(folder) if folder else None
    if path:
        check_writable(path, "folder")
        if any(path.glob("*.safetensors")) and not (parent and parent.folder.samefile(path)):
            raise InputError(f"{path} holds another run: choose another folder, or set resume to it")
    with torch.random.fork_rng(devices=[]):
        training = Training(config, parent, objective, network)
        if path and not training.trainer.ranks.rank:
            path.mkdir(parents=True, exist_ok=True)
            write_atomically(path / "config.json", training.config.model_dump_json(indent=2).encode())
        return training.run(path, tracker or Tracker())
