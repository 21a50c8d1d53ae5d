"""From a config to what a run will do: its stages, and the audio that they train and validate on."""

import logging
from dataclasses import dataclass
from pathlib import Path

from cpc_speech.configs.schema import Config
from cpc_speech.configs.training import AugmentSettings
from cpc_speech.data.corpus import BadFiles, Corpus, load_corpus
from cpc_speech.data.split import Split, split_corpus
from cpc_speech.data.table import Table
from cpc_speech.model.bundle import Model
from cpc_speech.model.errors import InputError
from cpc_speech.model.networks.base import Network
from cpc_speech.model.networks.frozen import FrozenSource
from cpc_speech.model.objectives.base import Objective
from cpc_speech.model.storage import check_size
from cpc_speech.training.configuration import SECTION_OF_PART
from cpc_speech.training.finetune import labelled_split
from cpc_speech.training.finetune_stages import FinetuneStage, FrozenSourceStage, HeadStage
from cpc_speech.training.process.hardware import Hardware
from cpc_speech.training.stages import PART_OF_STAGE, OwnStage, Stage, pretraining_stages
from cpc_speech.training.teacher_cache import TeacherCache
from cpc_speech.training.teachers import open_teacher
from cpc_speech.validation.phones import PhoneTest
from cpc_speech.validation.sources.base import FeatureSource
from cpc_speech.validation.sources.opening import open_source

log = logging.getLogger("cpc")

SOURCE_AXES = 512  # of a frozen source, which its head is trained on

Classes = dict[str, type[Network]]


@dataclass(frozen=True)
class Plan:
    stages: list[Stage]
    split: Split
    bad_files: BadFiles
    teacher_cache: TeacherCache | None = None  # still to be filled
    phone_test: PhoneTest | None = None
    first: int = 0  # the stage that a new run begins with

    def fingerprints(self) -> dict[str, str]:
        found = {"corpus": self.split.train.fingerprint(), "valid_corpus": self.split.valid.fingerprint()}
        for stage in self.stages:
            found |= stage.fingerprints(self.split.train)
        return found


def check_config(config: Config, classes: Classes, objective: type[Objective] | None, start: Model) -> None:
    """What can be refused before any corpus is read."""
    if config.label:
        if isinstance(config.checkpoint, list) or objective or (config.checkpoint and config.init_from):
            raise InputError("finetune takes one checkpoint, and no objective")
        _check_finetuning(config)
    elif not objective:
        _check_teachers(config, start)
    for part in {PART_OF_STAGE[stage] for stage in config.stages}:
        settings = getattr(config, SECTION_OF_PART[part])
        check_size(lambda kind=classes[part], settings=settings: kind(settings))  # type: ignore[misc]


def _check_finetuning(config: Config) -> None:
    if config.frozen_source:
        if not config.finetune.frozen or config.augment != AugmentSettings():
            raise InputError(f"{config.checkpoint} stays frozen, and takes no augment.* settings")
    elif config.finetune.frozen and not config.start:
        raise InputError("finetune.frozen needs a checkpoint")


def _check_teachers(config: Config, start: Model) -> None:
    if "distil" in config.stages and config.augment.speed:
        raise InputError(
            "the stage distil cannot take augment.speed: the teacher's frames are of the audio as it is"
        )
    if "student" in config.stages:
        earlier = config.stages[: config.stages.index("student")]
        if not {*start.networks, *earlier} - {"voice"}:
            raise InputError(
                "the stage student needs a teacher: put cpc or distil before it, or set init_from"
            )


@dataclass(frozen=True)
class Planner:
    config: Config
    classes: Classes
    hardware: Hardware
    corpus: Corpus
    valid: Table | None

    def pretraining(self, objective: type[Objective] | None) -> Plan:
        config = self.config
        table = self.corpus.table
        cache = None
        if "distil" in config.stages and not objective:
            everything = table if self.valid is None else Table.join([table, self.valid])
            source = open_teacher(config, everything, self.hardware, list(self.classes.values()))
            log.info("Teacher: %s", source.title)
            cache = self._cache(source, everything, config.student.hop, config.distil.axes)
        if objective:
            stages: list[Stage] = [OwnStage(config, self.classes, objective)]
        else:
            stages = pretraining_stages(config, self.classes, cache)
        strictest = max((stage.shape for stage in stages), key=lambda shape: shape.shortest)
        split = split_corpus(table, self.valid, strictest)
        return Plan(stages, split, self.corpus.bad_files, cache, self._phone_test(split))

    def _phone_test(self, split: Split) -> PhoneTest | None:
        config = self.config
        if not config.phones:
            if config.validation.best.startswith(("abx.", "phone.")):
                raise InputError(f"validation.best={config.validation.best} needs phones=<alignments>")
            return None
        wholes = self.corpus.table if self.valid is None else self.valid
        minutes = config.validation.phone_minutes
        test = PhoneTest(
            split.valid, wholes, Path(config.phones), minutes, self.corpus.bad_files, config.data.cache
        )
        log.info("ABX and the phone probe: on %s", test.table.describe())
        return test

    def finetuning(self, start: Model) -> Plan:
        config = self.config
        part = _part_to_finetune(config, start)
        hop = getattr(config, SECTION_OF_PART[part]).hop
        split, shape, vocabulary = labelled_split(self.corpus.table, self.valid, config, hop)
        stage = FinetuneStage(config, self.classes, part, shape, vocabulary)
        share = config.finetune.head_share
        if not share or not config.start or config.finetune.frozen:
            return Plan([stage], split, self.corpus.bad_files)
        head_gets_no_step = config.max_steps is not None and share * config.max_steps < 1
        return Plan([HeadStage(stage), stage], split, self.corpus.bad_files, first=int(head_gets_no_step))

    def head_on_frozen_source(self, name: str) -> Plan:
        precision = self.hardware.precision
        source = open_source(name, self.config.layer, self.hardware.device, precision=precision)
        split, shape, vocabulary = labelled_split(
            self.corpus.table, self.valid, self.config, FrozenSource.hop
        )
        cache = self._cache(source, Table.join([split.train, split.valid]), FrozenSource.hop, SOURCE_AXES)
        stage = FrozenSourceStage(self.config, shape, vocabulary, cache, precision)
        return Plan([stage], split, self.corpus.bad_files, cache)

    def _cache(self, source: FeatureSource, table: Table, hop: int, axes: int) -> TeacherCache:
        return TeacherCache(source, table, hop, axes, self.config.data.cache, self.corpus.bad_files)


def plan_run(
    config: Config,
    classes: Classes,
    objective: type[Objective] | None,
    start: Model,
    hardware: Hardware,
    legacy_corpus: bool,
) -> Plan:
    corpus = load_corpus(config.corpus, config.audio_root, config.data, legacy_corpus)
    valid = None
    if config.valid_corpus:
        valid = load_corpus(config.valid_corpus, config.audio_root, config.data, legacy_corpus).table
    planner = Planner(config, classes, hardware, corpus, valid)
    if config.frozen_source:
        plan = planner.head_on_frozen_source(config.frozen_source)
    elif config.label:
        plan = planner.finetuning(start)
    else:
        plan = planner.pretraining(objective)
    log.info("Corpus: %s", corpus.table.describe())
    log.info("Speakers: %s", corpus.table.describe_speakers())
    log.info("Held out: %s", plan.split.valid.describe())
    return plan


def _part_to_finetune(config: Config, start: Model) -> str:
    """The start's main part. From scratch, the one that the recipe would have trained last."""
    parts = list(start.networks) or [PART_OF_STAGE[stage] for stage in config.stages]
    others = [part for part in parts if part != "voice"]
    if not others:
        raise InputError("finetune needs a CPC network or a student, and this model has only a voice")
    return others[-1]
