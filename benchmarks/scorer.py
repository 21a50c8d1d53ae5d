"""The scorer behind the quality figures. It imports nothing of the project, and reads only files.

    python -m benchmarks.scorer PHONES.ctm --features FOLDER --embeddings FOLDER

The folders are those that `extract` and `embed` write, for every utterance of the CTM file. Ids are
LibriSpeech's: speaker-chapter-number. One line of JSON is printed, in percent:

    abx_within, abx_across  the ABX error on triphones, within and across speakers
    phone                   the accuracy of a linear probe on single frames, tested on every fifth speaker
    speaker                 with --speaker, that of a probe for the speaker, on every fifth utterance
    eer                     the equal error rate of the cosine of two embeddings
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

import numba
import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_curve

FRAMES_PER_SECOND = 100
SLACK_FRAMES = 5  # by which features and labels may differ in length
SILENCE = "SIL"
MAX_GROUP = 10  # triphones of one context, speaker and phone
MAX_X_SPEAKERS = 5
PROBE_STRIDE = 7  # odd, so that a model with a step of 20 ms is tested on both of its frames
PROBE_PENALTY = 1e-4  # on the squared weights, beside the mean cross-entropy
TEST_ONE_IN = 5


class Segment(NamedTuple):
    start: int  # in frames
    end: int
    phone: str


class Triphone(NamedTuple):
    utterance: str
    start: int
    end: int


class Cell(NamedTuple):
    """A and X have one phone and B another, all in one context. A and B are of one speaker."""

    condition: str
    phones: tuple[str, str]
    speaker: str
    a: list[Triphone]
    b: list[Triphone]
    x: list[Triphone]


Alignments = dict[str, list[Segment]]  # by utterance, as are arrays
Arrays = dict[str, np.ndarray]
Context = dict[str, dict[str, list[Triphone]]]  # by speaker, then by central phone


def speaker_of(utterance: str) -> str:
    return utterance.split("-")[0]


def chapter_of(utterance: str) -> str:
    return utterance.split("-")[1]


def unit_length(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-12)


# Reading


def read_ctm(path: Path) -> Alignments:
    """In the order of the ids."""
    alignments = defaultdict(list)
    for number, line in enumerate(path.read_text("utf-8").splitlines(), 1):
        try:
            utterance, _, start, duration, phone = line.split()
            first = round(float(start) * FRAMES_PER_SECOND)
            end = round((float(start) + float(duration)) * FRAMES_PER_SECOND)
        except ValueError:
            raise SystemExit(f"{path}, line {number}: expected id, channel, start, duration, phone") from None
        if utterance.count("-") != 2:
            raise SystemExit(f"{path}, line {number}: {utterance} is not speaker-chapter-number")
        alignments[utterance].append(Segment(first, end, phone))
    return dict(sorted(alignments.items()))


def read_arrays(folder: Path, alignments: Alignments, axes: int) -> Arrays:
    files = {path.stem: path for path in folder.rglob("*.npy")}
    arrays = {}
    for utterance, segments in alignments.items():
        if utterance not in files:
            raise SystemExit(f"{folder} has no {utterance}.npy")
        array = np.load(files[utterance]).astype(np.float32)
        if array.ndim != axes or not np.isfinite(array).all():
            raise SystemExit(f"{files[utterance]} is not a finite array with {axes} axes")
        if axes == 2 and abs(len(array) - segments[-1].end) > SLACK_FRAMES:
            raise SystemExit(f"{files[utterance]} has {len(array)} frames, and its labels {segments[-1].end}")
        arrays[utterance] = array
    return arrays


# ABX


@numba.njit
def mean_cost_of_cheapest_path(costs: np.ndarray) -> float:
    """Dynamic time warping. Of equally cheap predecessors, the diagonal one is taken."""
    rows, columns = costs.shape
    total = np.full((rows + 1, columns + 1), np.inf)
    length = np.zeros((rows + 1, columns + 1))
    total[0, 0] = 0
    for i in range(1, rows + 1):
        for j in range(1, columns + 1):
            best = (i - 1, j - 1)
            for other in ((i, j - 1), (i - 1, j)):
                if total[other] < total[best]:
                    best = other
            total[i, j] = total[best] + costs[i - 1, j - 1]
            length[i, j] = length[best] + 1
    return total[rows, columns] / length[rows, columns]


def dtw_distance(unit_frames: Arrays, first: Triphone, second: Triphone) -> float:
    x = unit_frames[first.utterance][first.start : first.end]
    y = unit_frames[second.utterance][second.start : second.end]
    cosines = (x @ y.T).astype(np.float64)
    return mean_cost_of_cheapest_path(np.arccos(cosines.clip(-1, 1)))


def find_contexts(alignments: Alignments) -> list[Context]:
    """Every three phones in a row without silence, grouped by the outer two."""
    contexts: dict[tuple[str, str], Context] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for utterance, segments in alignments.items():
        for before, centre, after in zip(segments, segments[1:], segments[2:], strict=False):
            if SILENCE not in (before.phone, centre.phone, after.phone):
                by_phone = contexts[before.phone, after.phone][speaker_of(utterance)]
                by_phone[centre.phone].append(Triphone(utterance, before.start, after.end))
    return list(contexts.values())


def draw_cells(context: Context, random: np.random.Generator) -> Iterator[Cell]:
    def draw(population: list, limit: int) -> list:
        return [population[index] for index in random.permutation(len(population))[:limit]]

    groups: Context = {}
    for speaker, by_phone in context.items():
        groups[speaker] = {phone: draw(group, MAX_GROUP) for phone, group in by_phone.items()}

    for speaker, own in groups.items():
        other_speakers = [by_phone for name, by_phone in groups.items() if name != speaker]
        x_groups = {}
        for phone in own:
            candidates = [by_phone[phone] for by_phone in other_speakers if phone in by_phone]
            x_groups[phone] = draw(candidates, MAX_X_SPEAKERS)
        for a, b in permutations(own, 2):
            if len(own[a]) > 1:
                yield Cell("abx_within", (a, b), speaker, own[a], own[b], own[a])
            for x in x_groups[a]:
                yield Cell("abx_across", (a, b), speaker, own[a], own[b], x)


def cell_error(cell: Cell, distance: Callable[[Triphone, Triphone], float]) -> float:
    """How often X is nearer to B than to A. A tie is half an error."""
    outcomes = []
    for x in cell.x:
        to_a = np.array([distance(x, a) for a in cell.a if a != x])
        to_b = np.array([distance(x, b) for b in cell.b])
        outcomes.append(np.heaviside(to_a[:, None] - to_b, 0.5))
    return float(np.mean(outcomes))


def abx_errors(features: Arrays, alignments: Alignments) -> dict[str, float]:
    """Cells are averaged for each speaker and pair of phones, then over speakers, then over pairs."""
    unit_frames = {utterance: unit_length(frames) for utterance, frames in features.items()}
    random = np.random.default_rng(0)
    errors: dict = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for context in find_contexts(alignments):
        distance = cache(partial(dtw_distance, unit_frames))
        for cell in draw_cells(context, random):
            errors[cell.condition][cell.phones][cell.speaker].append(cell_error(cell, distance))

    scores = {}
    for condition, by_phones in errors.items():
        of_pairs = []
        for by_speaker in by_phones.values():
            of_pairs.append(np.mean([np.mean(cells) for cells in by_speaker.values()]))
        scores[condition] = float(np.mean(of_pairs))
    return scores


# Linear probes


def whiten(frames: np.ndarray, fitted_on: np.ndarray) -> np.ndarray:
    """Standardise and decorrelate, by the statistics of the rows in the mask `fitted_on`."""
    standard = (frames - frames[fitted_on].mean(0)) / (frames[fitted_on].std(0) + 1e-6)
    variances, axes = np.linalg.eigh(np.cov(standard[fitted_on].T))
    return standard @ axes / np.sqrt(variances.clip(min=0) + 1e-3)


def linear_accuracy(frames: np.ndarray, labels: np.ndarray, test: np.ndarray) -> float:
    """On the rows in the mask `test`, of a classifier that is fitted on the others."""
    train = ~test
    x = whiten(frames, train)
    # scikit-learn minimises C times the summed loss, plus half the squared weights.
    classifier = LogisticRegression(C=1 / (2 * PROBE_PENALTY * train.sum()), max_iter=500)
    return float(classifier.fit(x[train], labels[train]).score(x[test], labels[test]))


def phone_accuracy(features: Arrays, alignments: Alignments) -> float:
    test_speakers = sorted({speaker_of(utterance) for utterance in features})[::TEST_ONE_IN]
    examples = []
    for utterance, frames in features.items():
        is_tested = speaker_of(utterance) in test_speakers
        for segment in alignments[utterance]:
            for time in range(segment.start, min(segment.end, len(frames))):
                if time % PROBE_STRIDE == 0:
                    examples.append((frames[time], segment.phone, is_tested))
    x, phones, test = (np.array(column) for column in zip(*examples, strict=True))
    if test.all():
        raise SystemExit("the phone probe needs at least two speakers")
    return linear_accuracy(x, phones, test)


def speaker_accuracy(features: Arrays) -> float:
    """As in the CPC paper, the utterances that are tested come from the same chapters as the others."""
    examples = []
    for number, utterance in enumerate(sorted(features)):
        is_tested = number % TEST_ONE_IN == 0
        examples += [
            (frame, speaker_of(utterance), is_tested) for frame in features[utterance][::PROBE_STRIDE]
        ]
    x, speakers, test = (np.array(column) for column in zip(*examples, strict=True))
    return linear_accuracy(x, speakers, test)


# Speaker verification


def equal_error_rate(embeddings: Arrays) -> float:
    """Over all pairs of two speakers, and all pairs of one speaker from two chapters."""
    vectors = unit_length(np.array(list(embeddings.values()), np.float64))
    speakers = np.array([speaker_of(utterance) for utterance in embeddings])
    chapters = np.array([chapter_of(utterance) for utterance in embeddings])
    first, second = np.triu_indices(len(vectors), 1)
    cosines = (vectors @ vectors.T)[first, second]
    is_target = speakers[first] == speakers[second]
    is_trial = ~is_target | (chapters[first] != chapters[second])
    if len(set(is_target[is_trial])) < 2:
        raise SystemExit("the EER needs two speakers, and one who has two chapters")
    false_alarms, hits, _ = roc_curve(is_target[is_trial], cosines[is_trial], drop_intermediate=False)
    return float(np.maximum(false_alarms, 1 - hits).min())


def score(
    alignments: Alignments,
    features: Path | None,
    embeddings: Path | None,
    with_abx: bool = True,
    with_speaker: bool = False,
) -> dict[str, float]:
    """In percent."""
    scores = {}
    if features:
        frames = read_arrays(features, alignments, axes=2)
        if with_abx:
            scores |= abx_errors(frames, alignments)
        scores["phone"] = phone_accuracy(frames, alignments)
        if with_speaker:
            scores["speaker"] = speaker_accuracy(frames)
    if embeddings:
        scores["eer"] = equal_error_rate(read_arrays(embeddings, alignments, axes=1))
    return {name: round(100 * value, 2) for name, value in scores.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("phones", type=Path, help="a CTM file")
    parser.add_argument("--features", type=Path, help="a folder that `extract` wrote")
    parser.add_argument("--embeddings", type=Path, help="a folder that `embed` wrote")
    parser.add_argument("--speaker", action="store_true", help="also probe single frames for the speaker")
    options = parser.parse_args()
    if not options.phones.is_file():
        parser.error(f"{options.phones} is not a file")
    if not options.features and not options.embeddings:
        parser.error("give --features, --embeddings or both")
    alignments = read_ctm(options.phones)
    print(json.dumps(score(alignments, options.features, options.embeddings, with_speaker=options.speaker)))


if __name__ == "__main__":
    main()
