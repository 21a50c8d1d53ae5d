"""Linear probes: which audio each fits and tests on, and its accuracy with an interval."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cpc_speech.configs.schema import ProbeSettings
from cpc_speech.data.corpus import BadFiles
from cpc_speech.data.phones import UNLABELLED, Alignments
from cpc_speech.data.sources.manifests import read_ids
from cpc_speech.data.table import Table, number_texts, rank_within
from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import FRAME
from cpc_speech.validation.probes.linear import classify
from cpc_speech.validation.sources.base import FeatureSource, pick_frames

log = logging.getLogger("cpc")

ONE_IN = 5
RESAMPLES = 300


@dataclass(frozen=True)
class Features:
    """Sampled frames and each utterance's mean. Rows of utterances that could not be read are NaN."""

    frames: np.ndarray
    pooled: np.ndarray


def compute_features(
    source: FeatureSource, table: Table, wanted: list[np.ndarray], bad_files: BadFiles
) -> Features:
    ends = np.cumsum([len(frames) for frames in wanted])
    frames = np.full((ends[-1], source.dim), np.nan, np.float32)
    pooled = np.full((len(table), frames.shape[1]), np.nan, np.float32)
    for row, (picked, mean) in source.map(
        lambda row, blocks: pick_frames(blocks, wanted[row]), table, bad_files
    ):
        frames[ends[row] - len(picked) : ends[row]], pooled[row] = picked, mean
    return Features(frames, pooled)


class Score(NamedTuple):
    value: float
    low: float  # of the 95% interval
    high: float


def with_interval(statistic: Callable[[np.ndarray], float], utterances: int) -> Score:
    """Bootstrap over utterances, since frames of one are not independent. `statistic` takes their weights."""
    random = np.random.default_rng(0)
    draws = (
        np.bincount(random.integers(utterances, size=utterances), minlength=utterances)
        for _ in range(RESAMPLES)
    )
    low, high = np.nanpercentile([statistic(weights) for weights in draws], [2.5, 97.5])
    return Score(statistic(np.ones(utterances)), float(low), float(high))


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
        fit, test = self.fit & readable, self.test & readable
        if not fit.any() or not test.any():
            raise InputError("a probe is left with no finite features to fit or to test on")
        truth, predictions = self.labels[test], classify(x[fit], self.labels[fit], x[test])
        utterance = np.unique(self.utterance[test], return_inverse=True)[1]
        right, total = np.bincount(utterance, truth == predictions), np.bincount(utterance)
        return (
            with_interval(lambda w: float((w * right).sum() / (w * total).sum()), len(total)),
            truth,
            predictions,
        )


def listed_split(table: Table, settings: ProbeSettings) -> tuple[np.ndarray, np.ndarray] | None:
    """The utterances to fit and to test on, if the user gave lists."""

    def listed(path: str) -> np.ndarray:
        names = set(read_ids(Path(path)))
        found = np.array([name in names for name in table.id])
        if not found.any():
            raise InputError(
                f"{path} lists none of the corpus's utterances, whose ids are like {table.id[0]}"
            )
        if found.sum() < len(names):
            log.warning(
                "%d of the %d ids in %s are not in the corpus.", len(names) - found.sum(), len(names), path
            )
        return found

    if not settings.test_split:
        return None
    test = listed(settings.test_split)
    fit = listed(settings.train_split) if settings.train_split else ~test
    if (fit & test).any():
        raise InputError(f"probe.train_split and probe.test_split both list {table.id[fit & test][0]}")
    return fit, test


def _last_recordings(table: Table, speaker: np.ndarray) -> np.ndarray:
    last: dict[int, str] = {}
    for number, recording in zip(speaker.tolist(), table.recording, strict=True):
        last[number] = max(recording, last.get(number, ""))
    return np.array(
        [last[n] == recording for n, recording in zip(speaker.tolist(), table.recording, strict=True)]
    )


def plan_tasks(
    table: Table,
    wanted: list[np.ndarray],
    phones: Alignments | None,
    settings: ProbeSettings,
    label: str | None = None,
) -> dict[str, Task]:
    rows = np.arange(len(table))
    of_frame = rows.repeat([len(frames) for frames in wanted])
    speaker, names = number_texts(table.speaker), list(dict.fromkeys(table.speaker))
    given = listed_split(table, settings)
    tasks = {}

    def add(
        name: str, at: np.ndarray, labels: np.ndarray, names: list[str], fit: np.ndarray, test: np.ndarray
    ) -> None:
        if settings.shuffle_labels:
            labels = np.random.default_rng(0).permutation(labels)
        fit, test = fit[at] & (labels != UNLABELLED), test[at] & (labels != UNLABELLED)
        if len(np.unique(labels[fit])) > 1 and test.any():
            tasks[name] = Task(at is rows, at, labels, names, fit, test)
        else:
            log.info("No %s probe: it needs two labels to fit on, and held-out examples of them.", name)

    labelled = table.speaker != ""
    takes = table.takes()
    first = np.sort(np.unique(takes, return_index=True)[1])
    fifth = np.isin(takes, takes[first[rank_within(speaker[first]) % ONE_IN == 1]])
    last = _last_recordings(table, speaker)
    last &= np.isin(speaker, speaker[~last])
    if alone := int((np.bincount(speaker[labelled]) == 1).sum()):
        log.info("%d speakers have one utterance: the speaker probes do not test them.", alone)
    for name, (fit, test) in {
        "speaker": given or (~fifth, fifth),
        "speaker_recording": (~last, last),
    }.items():
        fit, test = fit & labelled, test & labelled & np.isin(speaker, speaker[fit])
        add(name, of_frame, speaker[of_frame], names, fit, test)
        add(f"{name}_pooled", rows, speaker, names, fit, test)

    # Held-out speakers where there are several, else held-out utterances.
    held = set(table.speakers[::ONE_IN])
    unseen = np.array([name in held for name in table.speaker]) if len(table.speakers) > 1 else fifth
    if phones:
        if missing := sum(name not in phones.segments for name in table.id):
            log.info("%d utterances have no phone labels: the phone probe leaves them out.", missing)
        counts = table.length // FRAME
        labels = np.concatenate(
            [phones.frames(*u)[at] for *u, at in zip(table.id, counts, wanted, strict=True)]
        )
        add("phone", of_frame, labels, phones.names, *(given or (~unseen, unseen)))
    if label:
        texts = table.labels(label)
        classes = list(dict.fromkeys(texts))
        labels = np.where(texts == "", UNLABELLED, number_texts(texts))
        if unlabelled := int((texts == "").sum()):
            log.info("%d utterances have no %s: that probe leaves them out.", unlabelled, label)
        fit, test = given or (~unseen, unseen)
        if (
            not np.intersect1d(labels[fit], labels[test & (texts != "")]).size
            or len(set(texts[fit]) - {""}) < 2
        ):
            raise InputError(
                f"label={label} needs two values to fit on, and held-out speakers who share one of them"
            )
        add("label", rows, labels, classes, fit, test)
    return tasks
