"""Speaker verification: the equal error rate of cosine scores between utterances' mean features."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from cpc_speech.data.entry import plain_name
from cpc_speech.data.sources.formats.records import read_records
from cpc_speech.data.sources.names import UtteranceNames
from cpc_speech.data.table import Table, number_texts
from cpc_speech.model.errors import InputError
from cpc_speech.validation.bootstrap import Score, with_interval

log = logging.getLogger("cpc")

MADE_TRIALS = 20_000
TRIALS_AT_ONCE = 10_000
IS_TARGET = dict.fromkeys(("1", "target", "tgt", "true"), True)
IS_TARGET |= dict.fromkeys(("0", "nontarget", "imp", "impostor", "imposter", "false"), False)
COLUMNS = {
    "enrol": "enrol enroll enrolment enrollment enrolid enrollid modelid model speaker utt1 file1 path1",
    "test": "test testid segmentid segment utterance utt2 file2 path2",
    "label": "label targettype target key answer same",
}


@dataclass(frozen=True)
class Enrolment:
    """A speaker who is represented by the mean of several utterances."""

    rows: np.ndarray  # of the table
    trials: np.ndarray  # the numbers of those that test against this speaker


@dataclass(frozen=True)
class Trials:
    pairs: np.ndarray  # [trials, 2] rows of the table; an enrolled speaker stands as their first utterance
    same: np.ndarray
    enrolments: list[Enrolment] = field(default_factory=list)

    def score(self, pooled: np.ndarray) -> Score:
        cosines = self._cosines(pooled)
        order = np.argsort(cosines)[: np.isfinite(cosines).sum()]  # unreadable audio gives NaN, sorted last
        utterances, pairs = np.unique(self.pairs[order], return_inverse=True)
        cosines, same = cosines[order], self.same[order]

        def weighted_rate(weights: np.ndarray) -> float:
            return equal_error_rate(cosines, same, weights[pairs].prod(1))

        return with_interval(weighted_rate, len(utterances))

    def _cosines(self, pooled: np.ndarray) -> np.ndarray:
        vectors = _unit_length((pooled - np.nanmean(pooled, 0)) / (np.nanstd(pooled, 0) + 1e-6))
        blocks = np.array_split(self.pairs, len(self.pairs) // TRIALS_AT_ONCE + 1)
        cosines = np.concatenate([vectors[block].prod(1).sum(1) for block in blocks])
        for enrolment in self.enrolments:
            tests = self.pairs[enrolment.trials, 1]
            rows = enrolment.rows[np.isfinite(vectors[enrolment.rows]).all(1)]
            is_enrolled = np.isin(tests, rows)  # an utterance is never compared with itself
            models = vectors[rows].sum(0) - is_enrolled[:, None] * vectors[tests]
            scores = (_unit_length(models) * vectors[tests]).sum(1)
            cosines[enrolment.trials] = np.where(len(rows) - is_enrolled > 0, scores, np.nan)
        return cosines


def _unit_length(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-12)


def equal_error_rate(scores: np.ndarray, same: np.ndarray, weights: np.ndarray) -> float:
    """For `scores` in ascending order. Equal scores fall on the same side of any threshold."""
    thresholds = np.flatnonzero(np.diff(scores, append=np.inf))
    targets_below = np.append(0, (weights * same).cumsum()[thresholds])
    impostors_below = np.append(0, (weights * ~same).cumsum()[thresholds])
    if not targets_below[-1] or not impostors_below[-1]:
        return np.nan
    misses = targets_below / targets_below[-1]
    false_alarms = 1 - impostors_below / impostors_below[-1]
    return float(np.interp(0, misses - false_alarms, misses))


def make_trials(table: Table) -> Trials | None:
    """As many pairs of one speaker as of two. The former span two recordings, if any do."""
    rows = np.flatnonzero(table.speaker != "")
    if not len(rows):
        return None
    speaker = number_texts(table.speaker)
    recording = number_texts(table.recording)
    rows = rows[np.argsort(speaker[rows], kind="stable")]
    random = np.random.default_rng(0)
    first = random.choice(rows, 10 * MADE_TRIALS)
    speakers_start = np.searchsorted(speaker[rows], speaker[first], "left")
    speakers_end = np.searchsorted(speaker[rows], speaker[first], "right")
    same_speaker = rows[random.integers(speakers_start, speakers_end)]
    anyone = random.choice(rows, len(first))

    def distinct_pairs(second: np.ndarray, keep: np.ndarray) -> np.ndarray:
        return random.permutation(np.unique(np.sort(np.stack([first, second], 1)[keep]), axis=0))

    in_two_recordings = recording[first] != recording[same_speaker]
    is_usable = in_two_recordings if in_two_recordings.any() else first != same_speaker
    targets = distinct_pairs(same_speaker, is_usable)[: MADE_TRIALS // 2]
    impostors = distinct_pairs(anyone, speaker[first] != speaker[anyone])[: len(targets)]
    if not len(impostors):
        return None
    pairs = np.concatenate([targets, impostors])
    return Trials(pairs, np.arange(len(pairs)) < len(targets))


def read_trials(path: Path, table: Table) -> Trials:
    """VoxCeleb's `1 path path`, or Kaldi's `id id target`, whose first id may be a speaker."""
    names = UtteranceNames(table)
    speakers = set(table.speakers)

    def row_of(name: str, place: str, or_else: str = "") -> int:
        rows = names.rows(name)
        if len(rows) != 1:
            raise InputError(f"{place}: {name} does not name one utterance{or_else} of the corpus")
        return rows[0]

    pairs: list[list[int]] = []
    same = []
    trials_of_speaker = defaultdict(list)
    for place, enrol, test, is_target in _read_lines(path, names):
        test_row = row_of(test, place)
        if enrol in speakers and enrol not in names.by_id:
            trials_of_speaker[enrol].append(len(pairs))
            pairs.append([test_row, test_row])  # the first is set below
        else:
            pairs.append([row_of(enrol, place, " or speaker"), test_row])
        same.append(is_target)
    if len(set(same)) < 2:
        raise InputError(f"{path} needs both same-speaker and different-speaker trials")
    trials = Trials(np.array(pairs), np.array(same))
    _enrol(trials, trials_of_speaker, table, path)
    return trials


def _read_lines(path: Path, names: UtteranceNames) -> Iterator[tuple[str, str, str, bool]]:
    """The place, the enrolment's name, the test's name and the answer of each trial."""
    header, records = read_records(path, COLUMNS, names.rows)
    if header:
        header.require(path, *COLUMNS)
    for place, fields in records:
        if header:
            record = header.by_role(fields, place)
            enrol, test, answer = record["enrol"], record["test"], record["label"]
        elif len(fields) != 3:
            raise InputError(f"{place}: expected `1 or 0, utterance, utterance`")
        # A word at the end is the answer, even after a speaker called 1.
        elif fields[0].lower() in IS_TARGET and (
            fields[2].isdigit() or plain_name(fields[2]) not in IS_TARGET
        ):
            answer, enrol, test = fields
        else:
            enrol, test, answer = fields
        is_target = IS_TARGET.get("0" if answer == "-1" else plain_name(answer))
        if is_target is None:
            raise InputError(f"{place}: expected an answer: 1 or 0, target or nontarget, tgt or imp")
        yield place, enrol, test, is_target


def _enrol(trials: Trials, trials_of_speaker: dict[str, list[int]], table: Table, path: Path) -> None:
    """Enrol each speaker on the utterances that no trial tests, or else on as few tested ones as can be."""
    is_tested = np.zeros(len(table), bool)
    is_tested[trials.pairs[:, 1]] = True
    enrolled_on_tests = []
    for speaker, numbers in trials_of_speaker.items():
        own = np.flatnonzero(table.speaker == speaker)
        rows = own[~is_tested[own]]
        if not len(rows):
            rows = np.setdiff1d(own, trials.pairs[numbers, 1])
        if not len(rows):
            if len(own) == 1:
                raise InputError(
                    f"{path} tests the only utterance of {speaker}, which leaves none to enrol on. "
                    "Add the enrolment audio: corpus='[enrol, test]'"
                )
            rows = own
            enrolled_on_tests.append(speaker)
        trials.pairs[numbers, 0] = rows[0]
        trials.enrolments.append(Enrolment(rows, np.array(numbers)))
    if enrolled_on_tests:
        log.warning(
            "%s tests every utterance of %d speakers, such as %s, so each trial enrols them on their other "
            "utterances. For the published protocol, add the enrolment audio to corpus.",
            path,
            len(enrolled_on_tests),
            enrolled_on_tests[0],
        )
