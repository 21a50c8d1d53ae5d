"""`train`: build, restore, step."""

import logging
import secrets

import numpy as np

from cpc_speech.commands import Job
from cpc_speech.configs.schema import Config, Intervals, Limits
from cpc_speech.data.augment import Augmenter, read_noise
from cpc_speech.data.corpus import BadFiles, load_corpus
from cpc_speech.data.files import write_atomically
from cpc_speech.data.loader import WindowReader
from cpc_speech.data.plan import BatchPlan, WindowShape
from cpc_speech.data.sample import sample_windows
from cpc_speech.data.split import Split, split_corpus
from cpc_speech.model.cpc import Learner
from cpc_speech.model.errors import InputError
from cpc_speech.model.storage import check_size, read_model_file
from cpc_speech.tracking.records import RunRecord, locate
from cpc_speech.tracking.tracker import Tracker
from cpc_speech.training.checkpoints import Checkpoint, load_checkpoint
from cpc_speech.training.hardware import Hardware, choose_hardware
from cpc_speech.training.loop import Trainer
from cpc_speech.training.memory import find_batch_sizes
from cpc_speech.training.meter import Meter
from cpc_speech.training.monitor import Monitor
from cpc_speech.training.ranks import Ranks
from cpc_speech.training.schedule import Budget
from cpc_speech.training.setup import start_from, window_shape, windows_together, worker_count
from cpc_speech.training.signals import Stopped, StopRequest
from cpc_speech.training.stepper import Stepper
from cpc_speech.validation.held_out import Validator

log = logging.getLogger("cpc")

CALIBRATION_WINDOWS = 128


def prepare(config: Config, parent: RunRecord | None) -> Job:
    ranks = Ranks()
    ranks.connect()
    checkpoint = load_checkpoint(parent.lineage(), config.start_epoch) if parent else None
    seed = secrets.randbelow(10**9) if config.seed is None else config.seed
    config, checkpoint, seed = ranks.share((config.model_copy(update={"seed": seed}), checkpoint, seed))
    hardware = choose_hardware(config.device, config.precision, ranks.local_rank)

    check_size(lambda: Learner(config.model, config.loss))
    shape = window_shape(config.data.window, config.model, config.loss)
    with ranks.one_per_node_first():
        split, bad_files = _read_data(config, shape)
        reader = WindowReader(split.train, config.data)
    fingerprints = _fingerprints(split, checkpoint, ranks)

    hardware.seed(seed)
    learner, seen = _initial_learner(config, split, shape, checkpoint)
    learner.to(hardware.device)
    augment = _augmenter(config, hardware, seed)
    windows = shape.windows_per_bucket(split.train.length)
    if checkpoint:
        sizes = checkpoint["batch_sizes"]
    elif config.batch_size == "auto":
        sizes = find_batch_sizes(learner, augment, hardware, windows, ranks)
    else:
        sizes = dict.fromkeys(windows, config.batch_size)
    plan = BatchPlan(
        split.train, shape, sizes, windows_together(min(sizes.values()), config.model, config.loss), seed
    )

    trainer = Trainer(
        Stepper(learner, augment, config.optim, hardware, seed, ranks.gradient_averager(learner)),
        plan,
        reader,
        Meter(learner, ranks, bad_files, config.optim.max_skipped),
        Budget(config.part(Limits), plan.batches_per_epoch, ranks.size * config.optim.accumulate),
        config.part(Intervals).filled_in(on_gpu=hardware.device.type == "cuda"),
        ranks,
        config.learning_rate,
        worker_count(config.num_workers, hardware, ranks.size),
    )
    if checkpoint:
        trainer.load_state_dict(checkpoint)
    if parent and parent.status == "COMPLETED" and not trainer.budget.steps_left(trainer.progress):
        raise InputError(
            f"run {parent.folder.name} has reached {trainer.budget.describe()}: raise that limit"
        )
    by_speaker = config.loss.negatives_from == "speaker"
    validator = Validator(split.train, split.valid, shape, config.validation, by_speaker, bad_files)
    identity = {"fingerprints": fingerprints, "batch_sizes": sizes, "config": config.model_dump()}

    def work(tracker: Tracker | None) -> float | None:
        stop = StopRequest()
        if tracker is None:
            trainer.train(None, stop)
            return None
        write_atomically(tracker.folder / "held_out.tsv", split.listing())
        monitor = Monitor(trainer.stepper, validator, tracker, config.keep_checkpoints, seen, identity)
        if checkpoint:
            monitor.restore(checkpoint)
        try:
            trainer.train(monitor, stop)
        except Stopped:
            log.info("Stopped at step %d. To go on: resume=%s", trainer.progress.step, tracker.folder)
            raise
        finally:
            monitor.close()
        return monitor.best.value

    return Job(config, work, (parent.folder, trainer.progress.step) if parent else None)


def _read_data(config: Config, shape: WindowShape) -> tuple[Split, BadFiles]:
    corpus = load_corpus(config.corpus, config.audio_root, config.data)
    valid = (
        load_corpus(config.valid_corpus, config.audio_root, config.data).table
        if config.valid_corpus
        else None
    )
    split = split_corpus(corpus.table, valid, shape)
    log.info("Corpus: %s", corpus.table.describe())
    log.info("Held out: %s", split.valid.describe())
    return split, corpus.bad_files


def _fingerprints(split: Split, checkpoint: Checkpoint | None, ranks: Ranks) -> dict[str, str]:
    fingerprints = {"corpus": split.train.fingerprint(), "valid_corpus": split.valid.fingerprint()}
    for name, fingerprint in fingerprints.items():
        if checkpoint and checkpoint["fingerprints"][name] != fingerprint:
            raise InputError(f"{name} has changed since the run that is resumed: its utterances differ")
    if any(theirs != fingerprints for theirs in ranks.gather(fingerprints)):
        raise InputError("the ranks see different corpora")
    return fingerprints


def _initial_learner(
    config: Config, split: Split, shape: WindowShape, checkpoint: Checkpoint | None
) -> tuple[Learner, np.ndarray]:
    """The network before the first step, and the keys of the utterances that it will have heard."""
    learner = Learner(config.model, config.loss)
    if checkpoint:
        return learner, checkpoint["seen"].numpy()
    if config.init_from:
        source = read_model_file(locate(config.init_from, config.log_dir))
        return learner, np.union1d(split.seen, start_from(learner, source))
    learner.model.calibrate(sample_windows([split.train], shape, CALIBRATION_WINDOWS).audio)
    return learner, split.seen


def _augmenter(config: Config, hardware: Hardware, seed: int) -> Augmenter:
    if not config.augment.noise_corpus:
        return Augmenter(config.augment)
    noise = load_corpus(
        config.augment.noise_corpus, None, config.data.model_copy(update={"speaker_pattern": None})
    )
    return Augmenter(config.augment, read_noise(noise, seed).to(hardware.device))
