"""From a config to what a run will do: its stages, and the audio that they train and validate on."""

import logging
from dataclasses import dataclass

from cpc_speech.configs.schema import Config
from cpc_speech.data.corpus import BadFiles, load_corpus
from cpc_speech.data.split import Split, split_corpus
from cpc_speech.data.table import Table
from cpc_speech.model.bundle import Model
from cpc_speech.model.errors import InputError
from cpc_speech.model.networks.base import Network
from cpc_speech.model.objectives.base import Objective
from cpc_speech.model.storage import check_size
from cpc_speech.training.configuration import SECTION_OF_PART
from cpc_speech.training.finetune import labelled_split
from cpc_speech.training.process.hardware import Hardware
from cpc_speech.training.stages import PART_OF_STAGE, FinetuneStage, OwnStage, Stage, pretraining_stages
from cpc_speech.training.teacher_cache import TeacherCache
from cpc_speech.training.teachers import open_teacher

log = logging.getLogger("cpc")

Classes = dict[str, type[Network]]


@dataclass(frozen=True)
class Plan:
    stages: list[Stage]
    split: Split
    bad_files: BadFiles
    teacher_cache: TeacherCache | None = None  # still to be filled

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
        if config.finetune.frozen and not config.start:
            raise InputError("finetune.frozen needs a checkpoint")
    elif not objective:
        _check_teachers(config, start)
    for part in {PART_OF_STAGE[stage] for stage in config.stages}:
        settings = getattr(config, SECTION_OF_PART[part])
        check_size(lambda kind=classes[part], settings=settings: kind(settings))  # type: ignore[misc]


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


def plan_run(
    config: Config,
    classes: Classes,
    objective: type[Objective] | None,
    start: Model,
    hardware: Hardware,
    legacy_corpus: bool,
) -> Plan:
    corpus = load_corpus(config.corpus, config.audio_root, config.data, legacy_corpus)
    table = corpus.table
    valid = None
    if config.valid_corpus:
        valid = load_corpus(config.valid_corpus, config.audio_root, config.data, legacy_corpus).table

    cache = None
    stages: list[Stage]
    if config.label:
        part = _part_to_finetune(config, start)
        hop = getattr(config, SECTION_OF_PART[part]).hop
        split, shape, vocabulary = labelled_split(table, valid, config, hop)
        stages = [FinetuneStage(config, classes, part, shape, vocabulary)]
    else:
        if objective:
            stages = [OwnStage(config, classes, objective)]
        else:
            if "distil" in config.stages:
                everything = table if valid is None else Table.join([table, valid])
                source = open_teacher(config, everything, hardware, list(classes.values()))
                log.info("Teacher: %s", source.title)
                cache = TeacherCache(
                    source, everything, config.student.hop, config.distil.axes, config.data.cache
                )
            stages = pretraining_stages(config, classes, cache)
        split = split_corpus(table, valid, max((stage.shape for stage in stages), key=lambda s: s.shortest))
    log.info("Corpus: %s", table.describe())
    log.info("Speakers: %s", table.describe_speakers())
    log.info("Held out: %s", split.valid.describe())
    return Plan(stages, split, corpus.bad_files, cache)


def _part_to_finetune(config: Config, start: Model) -> str:
    """The start's main part. From scratch, the one that the recipe would have trained last."""
    parts = list(start.networks) or [PART_OF_STAGE[stage] for stage in config.stages]
    others = [part for part in parts if part != "voice"]
    if not others:
        raise InputError("finetune needs a CPC network or a student, and this model has only a voice")
    return others[-1]
