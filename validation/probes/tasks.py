"""Linear probes: which audio each fits and tests on, and its accuracy with an interval."""

import logging
from dataclasses import dataclass

import numpy as np

from cpc_speech.configs.commands import ProbeSettings
from cpc_speech.data.phones import UNLABELLED, Alignments
from cpc_speech.data.table import Table, number_texts
from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import FRAME
from cpc_speech.validation.bootstrap import Score, with_interval
from cpc_speech.validation.probes.features import Features, utterance_of_frames
from cpc_speech.validation.probes.linear import classify
from cpc_speech.validation.probes.splits import (
    Split,
    listed_split,
    split_by_recording,
    split_by_speaker,
    split_by_utterance,
)

log = logging.getLogger("cpc")


@dataclass(frozen=True)
class Task:
    """One classification. Each array has an entry per example: a frame, or a pooled utterance."""

    pooled: bool
    utterance: np.ndarray
    labels: np.ndarray
    names: list[str]
    fit: np.ndarray
    test: np.ndarray

    @property
    def chance(self) -> float:
        """Of always answering the most frequent label of the test set."""
        return float(np.bincount(self.labels[self.test]).max() / self.test.sum())

    def score(self, features: Features) -> tuple[Score, np.ndarray, np.ndarray]:
        """The accuracy, with the true and the predicted labels."""
        x = features.pooled if self.pooled else features.frames
        readable = np.isfinite(x).all(1)
        fit = self.fit & readable
        test = self.test & readable
        if not fit.any() or not test.any():
            raise InputError("a probe is left with no finite features to fit or to test on")
        truth = self.labels[test]
        predictions = classify(x[fit], self.labels[fit], x[test])

        _, utterance = np.unique(self.utterance[test], return_inverse=True)
        right = np.bincount(utterance, truth == predictions)
        total = np.bincount(utterance)

        def accuracy(weights: np.ndarray) -> float:
            return float((weights * right).sum() / (weights * total).sum())

        return with_interval(accuracy, len(total)), truth, predictions


def plan_tasks(
    table: Table,
    wanted: list[np.ndarray],
    phones: Alignments | None,
    settings: ProbeSettings,
    label: str | None = None,
) -> dict[str, Task]:
    """Each probe that the corpus allows. `wanted` has the sampled frames of each utterance."""
    of_frame = utterance_of_frames(wanted)
    listed = listed_split(table, settings)
    tasks = {}

    def add(name: str, labels: np.ndarray, names: list[str], split: Split, pooled: bool) -> None:
        utterance = np.arange(len(table)) if pooled else of_frame
        if settings.shuffle_labels:
            labels = np.random.default_rng(0).permutation(labels)
        if task := _task(pooled, utterance, labels, names, split):
            tasks[name] = task
        else:
            log.info("No %s probe: it needs two labels to fit on, and held-out examples of them.", name)

    speaker = number_texts(table.speaker)
    speaker_names = list(dict.fromkeys(table.speaker))
    has_speaker = table.speaker != ""
    if alone := int((np.bincount(speaker[has_speaker]) == 1).sum()):
        log.info("%d speakers have one utterance: the speaker probes do not test them.", alone)
    speaker_splits = {
        "speaker": listed or split_by_utterance(table),
        "speaker_recording": split_by_recording(table),
    }
    for name, split in speaker_splits.items():
        is_fitted = np.isin(speaker, speaker[split.fit])
        usable = Split(split.fit & has_speaker, split.test & has_speaker & is_fitted)
        add(name, speaker[of_frame], speaker_names, usable, pooled=False)
        add(f"{name}_pooled", speaker, speaker_names, usable, pooled=True)

    new_speakers = listed or split_by_speaker(table)
    if phones:
        add("phone", _phone_labels(table, wanted, phones), phones.names, new_speakers, pooled=False)
    if label:
        labels, classes = _column_labels(table, label, new_speakers)
        add("label", labels, classes, new_speakers, pooled=True)
    return tasks


def plan_phone_task(table: Table, wanted: list[np.ndarray], phones: Alignments) -> Task | None:
    """The phone probe alone, if the corpus allows it."""
    labels = _phone_labels(table, wanted, phones)
    return _task(False, utterance_of_frames(wanted), labels, phones.names, split_by_speaker(table))


def _task(
    pooled: bool, utterance: np.ndarray, labels: np.ndarray, names: list[str], split: Split
) -> Task | None:
    fit = split.fit[utterance] & (labels != UNLABELLED)
    test = split.test[utterance] & (labels != UNLABELLED)
    is_possible = len(np.unique(labels[fit])) > 1 and test.any()
    return Task(pooled, utterance, labels, names, fit, test) if is_possible else None


def _phone_labels(table: Table, wanted: list[np.ndarray], phones: Alignments) -> np.ndarray:
    if missing := sum(name not in phones.segments for name in table.id):
        log.info("%d utterances have no phone labels: the phone probe leaves them out.", missing)
    utterances = zip(table.id, table.length // FRAME, wanted, strict=True)
    return np.concatenate([phones.frames(name, count)[sampled] for name, count, sampled in utterances])


def _column_labels(table: Table, column: str, split: Split) -> tuple[np.ndarray, list[str]]:
    """Each utterance's class, and the names of the classes."""
    texts = table.labels(column)
    if unlabelled := int((texts == "").sum()):
        log.info("%d utterances have no %s: that probe leaves them out.", unlabelled, column)
    fitted = set(texts[split.fit]) - {""}
    if len(fitted) < 2 or fitted.isdisjoint(texts[split.test]):
        raise InputError(
            f"label={column} needs two values to fit on, and held-out speakers who share one of them"
        )
    return np.where(texts == "", UNLABELLED, number_texts(texts)), list(dict.fromkeys(texts))
