"""Dynamic time warping between every two of many short items, compiled by Numba."""

import numba
import numpy as np

from cpc_speech.validation.abx.store import Frames

# arccos(x) = sqrt(1 - x) * polynomial(x) on [0, 1], to 2e-8 (Abramowitz and Stegun 4.4.46).
# Unlike the library's arccos, this can be computed for many values at once.
TERMS = (
    -0.0012624911,
    0.0066700901,
    -0.0170881256,
    0.0308918810,
    -0.0501743046,
    0.0889789874,
    -0.2145988016,
    1.5707963050,
)
POLYNOMIAL = tuple(np.float32(term / np.pi) for term in TERMS)  # angles are in units of pi

# Closer than this to 0 or to pi, a float32 cosine says too little about its angle.
NARROW_ANGLE = np.float32(0.01)

# Python's own numbers would make Numba compute in float64.
ZERO = np.float32(0)
ONE = np.float32(1)
UNREACHABLE = np.float32(1e30)

compiled = numba.njit(nogil=True, cache=True, fastmath=True, error_model="numpy")


def dtw_distances(first: list[Frames], second: list[Frames]) -> np.ndarray:
    """Each pair's mean angle along its cheapest path, from 0 to 1."""
    x, x_bounds, x_index = _concatenate(first)
    y, y_bounds, y_index = _concatenate(second)
    angles = x @ y.T
    _cosines_to_angles(angles.ravel())
    _refine_narrow_angles(angles, x, y)
    return _cheapest_paths(angles, x_bounds, x_index, y_bounds, y_index)


def _concatenate(items: list[Frames]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct frames, where each item starts and ends, and which distinct frame each frame is."""
    distinct = np.concatenate([item.distinct for item in items])
    bounds = np.cumsum([0, *(len(item.is_new) for item in items)])
    index = np.concatenate([item.is_new for item in items]).cumsum() - 1
    # Unsigned, so that Numba need not check each index for being negative.
    return distinct, bounds.astype(np.uint64), index.astype(np.uint64)


@compiled
def _cosines_to_angles(values: np.ndarray) -> None:
    for at in range(len(values)):
        magnitude = min(abs(values[at]), ONE)
        series = ZERO
        for term in POLYNOMIAL:
            series = series * magnitude + term
        angle = np.sqrt(ONE - magnitude) * series
        values[at] = angle if values[at] > 0 else ONE - angle


@compiled
def _refine_narrow_angles(angles: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
    """Take the angle of nearly equal or opposite frames from their chord, which keeps its precision."""
    for i in range(len(x)):
        for j in range(len(y)):
            is_opposite = angles[i, j] > ONE - NARROW_ANGLE
            if not is_opposite and angles[i, j] >= NARROW_ANGLE:
                continue
            sign = -ONE if is_opposite else ONE
            squared_chord = ZERO
            for d in range(x.shape[1]):
                difference = x[i, d] - sign * y[j, d]
                squared_chord += difference * difference
            angle = 2 * np.arcsin(np.sqrt(squared_chord) / 2) / np.pi
            angles[i, j] = 1 - angle if is_opposite else angle


@compiled
def _cheapest_paths(
    angles: np.ndarray, x_bounds: np.ndarray, x_index: np.ndarray, y_bounds: np.ndarray, y_index: np.ndarray
) -> np.ndarray:
    """The mean cost of the cheapest path from each x item to each y item."""
    means = np.empty((len(x_bounds) - 1, len(y_bounds) - 1), np.float32)
    # Only one row of the usual table is kept, for all the y items side by side.
    totals = np.empty(len(y_index), np.float32)
    lengths = np.zeros(len(y_index), np.float32)
    for x in range(means.shape[0]):
        totals[:] = UNREACHABLE
        for i in range(x_bounds[x], x_bounds[x + 1]):
            costs = angles[x_index[i]]
            for y in range(means.shape[1]):
                # The total and the length of the best path to each of a cell's three predecessors.
                diagonal = ZERO if i == x_bounds[x] else UNREACHABLE
                diagonal_length = ZERO
                left = UNREACHABLE
                left_length = ZERO
                for j in range(y_bounds[y], y_bounds[y + 1]):
                    above = totals[j]
                    above_length = lengths[j]
                    length = above_length if above < diagonal else diagonal_length
                    best = min(above, diagonal)
                    length = left_length if left < best else length
                    best = min(left, best)

                    left = best + costs[y_index[j]]
                    left_length = length + ONE
                    totals[j] = left
                    lengths[j] = left_length
                    diagonal = above
                    diagonal_length = above_length
        for y in range(means.shape[1]):
            last = np.int64(y_bounds[y + 1]) - 1
            means[x, y] = totals[last] / lengths[last]
    return means


@numba.njit(nogil=True, cache=True)
def count_errors(
    distances: np.ndarray,
    x_items: np.ndarray,
    x_group: np.ndarray,
    a_group_of: np.ndarray,
    own_items: np.ndarray,
    own_group: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The wrong triples and all triples, each `[groups of X, groups of B]`. A tie is half an error.

    `distances` is `[x_items, own_items]`. A and B are own items, and `a_group_of` gives, for each
    group of X, the own group that has the same phone.
    """
    wrong = np.zeros((len(a_group_of), own_group.max() + 1))
    triples = np.zeros_like(wrong)
    for x in range(len(x_items)):
        for a in range(len(own_items)):
            if own_group[a] != a_group_of[x_group[x]] or own_items[a] == x_items[x]:
                continue
            for b in range(len(own_items)):
                if own_group[b] != own_group[a]:
                    cell = x_group[x], own_group[b]
                    wrong[cell] += (np.sign(distances[x, a] - distances[x, b]) + 1) / 2
                    triples[cell] += 1
    return wrong, triples
