"""Speaker verification: the equal error rate of cosine scores between utterances' mean features."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cpc_speech.data.files import read_fields
from cpc_speech.data.table import Table, number_texts
from cpc_speech.model.errors import InputError
from cpc_speech.validation.probes.tasks import Score, with_interval

MADE_TRIALS = 20_000
TRIALS_AT_ONCE = 10_000
ANSWERS = {"1": True, "target": True, "true": True, "0": False, "nontarget": False, "false": False}


@dataclass(frozen=True)
class Trials:
    pairs: np.ndarray  # [trials, 2] rows of the table
    same: np.ndarray

    def score(self, pooled: np.ndarray) -> Score:
        vectors = (pooled - np.nanmean(pooled, 0)) / (np.nanstd(pooled, 0) + 1e-6)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-12
        blocks = np.array_split(self.pairs, len(self.pairs) // TRIALS_AT_ONCE + 1)
        cosines = np.concatenate([vectors[block].prod(1).sum(1) for block in blocks])
        order = np.argsort(cosines)[: np.isfinite(cosines).sum()]
        used, pairs = np.unique(self.pairs[order], return_inverse=True)
        cosines, same = cosines[order], self.same[order]
        return with_interval(
            lambda weights: equal_error_rate(cosines, same, weights[pairs].prod(1)), len(used)
        )


def equal_error_rate(scores: np.ndarray, same: np.ndarray, weights: np.ndarray) -> float:
    """For `scores` in ascending order. Equal scores fall on the same side of any threshold."""
    thresholds = np.flatnonzero(np.diff(scores, append=np.inf))
    missed, refused = (np.append(0, (weights * kind).cumsum()[thresholds]) for kind in (same, ~same))
    if not missed[-1] or not refused[-1]:
        return np.nan
    misses, false_alarms = missed / missed[-1], 1 - refused / refused[-1]
    return float(np.interp(0, misses - false_alarms, misses))


def make_trials(table: Table) -> Trials | None:
    """As many pairs of one speaker as of two. The former span two recordings, if any do."""
    rows = np.flatnonzero(table.speaker != "")
    if not len(rows):
        return None
    speaker, recording = number_texts(table.speaker), number_texts(table.recording)
    rows = rows[np.argsort(speaker[rows], kind="stable")]
    random = np.random.default_rng(0)
    first = random.choice(rows, 10 * MADE_TRIALS)
    low, high = (np.searchsorted(speaker[rows], speaker[first], side) for side in ("left", "right"))  # type: ignore[call-overload]
    own, anyone = rows[random.integers(low, high)], random.choice(rows, len(first))
    apart = recording[first] != recording[own]

    def distinct(second: np.ndarray, keep: np.ndarray) -> np.ndarray:
        return random.permutation(np.unique(np.sort(np.stack([first, second], 1)[keep]), axis=0))

    targets = distinct(own, apart if apart.any() else first != own)[: MADE_TRIALS // 2]
    others = distinct(anyone, speaker[first] != speaker[anyone])[: len(targets)]
    if not len(others):
        return None
    return Trials(np.concatenate([targets, others]), np.arange(len(targets) + len(others)) < len(targets))


def read_trials(path: Path, table: Table) -> Trials:
    """VoxCeleb's `1 path path`, or Kaldi's `id id target`."""
    rows = {name: row for row, name in enumerate(table.id)}
    by_path: dict[str, int | None] = {}  # None where the end of a path fits several files
    for row, file in enumerate(table.file):
        for depth in (1, 2, 3):
            ending = "/".join(file.rsplit("/", depth)[1:]).rpartition(".")[0]
            by_path[ending] = None if ending in by_path else row

    def find(name: str, place: str) -> int:
        row = rows.get(name, by_path.get("/".join(name.split("/")[-3:]).rpartition(".")[0]))
        if row is None:
            raise InputError(f"{place}: {name} does not name one utterance of the corpus")
        return row

    pairs, same = [], []
    for place, fields in read_fields(path):
        at = 2 if fields[-1].lower().endswith("target") or fields[0].lower() not in ANSWERS else 0
        if len(fields) != 3 or fields[at].lower() not in ANSWERS:
            raise InputError(f"{place}: expected `1 or 0, utterance, utterance`")
        same.append(ANSWERS[fields.pop(at).lower()])
        pairs.append([find(name, place) for name in fields])
    if len(set(same)) < 2:
        raise InputError(f"{path} needs both same-speaker and different-speaker trials")
    return Trials(np.array(pairs), np.array(same))
