"""Dynamic time warping between every two of many short items, compiled by Numba."""

import numba
import numpy as np

from cpc_speech.validation.abx.store import Frames

# arccos(x) / pi = sqrt(1 - x) * polynomial(x) on [0, 1], to 1e-8 (Abramowitz and Stegun 4.4.46).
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
POLYNOMIAL = tuple(np.float32(term / np.pi) for term in TERMS)
ZERO, ONE, FAR = np.float32(0), np.float32(1), np.float32(1e30)


@numba.njit(nogil=True, cache=True, fastmath=True, error_model="numpy")
def _to_angles(cosines: np.ndarray) -> None:
    for at in range(len(cosines)):
        x, series = min(abs(cosines[at]), ONE), ZERO
        for term in POLYNOMIAL:
            series = series * x + term
        angle = np.sqrt(ONE - x) * series
        cosines[at] = angle if cosines[at] > 0 else ONE - angle


@numba.njit(nogil=True, cache=True, fastmath=True, error_model="numpy")
def _walk(
    costs: np.ndarray,
    rows: np.ndarray,
    row_is_new: np.ndarray,
    columns: np.ndarray,
    column_is_new: np.ndarray,
) -> np.ndarray:
    row_of, column_of = row_is_new.cumsum() - 1, (column_is_new.cumsum() - 1).astype(np.uint64)
    means = np.empty((len(rows) - 1, len(columns) - 1), np.float32)
    # One row of the table of totals, and of their paths' lengths, for all the column items side by side.
    totals, lengths = np.empty(len(column_of), np.float32), np.zeros(len(column_of), np.float32)
    for x in range(len(means)):
        totals[:] = FAR
        for i in range(rows[x], rows[x + 1]):
            row = costs[row_of[i]]
            for y in range(len(columns) - 1):
                corner, corner_length = ZERO if i == rows[x] else FAR, ZERO
                left, left_length = FAR, ZERO
                for j in range(np.uint64(columns[y]), np.uint64(columns[y + 1])):
                    up, up_length = totals[j], lengths[j]
                    best, length = min(up, corner), up_length if up < corner else corner_length
                    left_length = (left_length if left < best else length) + ONE
                    left = min(left, best) + row[column_of[j]]
                    totals[j], lengths[j], corner, corner_length = left, left_length, up, up_length
        for y in range(len(columns) - 1):
            means[x, y] = totals[columns[y + 1] - 1] / lengths[columns[y + 1] - 1]
    return means


def _joined(items: list[Frames]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    distinct, is_new = zip(*items, strict=True)
    return np.concatenate(distinct), np.cumsum([0, *map(len, is_new)]), np.concatenate(is_new)


def dtw_distances(first: list[Frames], second: list[Frames]) -> np.ndarray:
    """Each pair's mean angle along its cheapest path, from 0 to 1."""
    (x, *rows), (y, *columns) = _joined(first), _joined(second)
    costs = x @ y.T
    _to_angles(costs.ravel())
    return _walk(costs, *rows, *columns)


@numba.njit(nogil=True, cache=True)
def cell_errors(
    distances: np.ndarray,
    x: np.ndarray,
    x_group: np.ndarray,
    a_group: np.ndarray,
    y: np.ndarray,
    y_group: np.ndarray,
    phone: np.ndarray,
    speaker: np.ndarray,
) -> np.ndarray:
    """A row for each group of X and group of B: is across, A's phone, B's phone, their speaker, the error."""
    cells = np.zeros((len(a_group), y_group.max() + 1, 6))
    for i in range(len(x)):
        for a in range(len(y)):
            if y_group[a] == a_group[x_group[i]] and y[a] != x[i]:
                for b in range(len(y)):
                    if y_group[b] != y_group[a]:
                        cell, gap = cells[x_group[i], y_group[b]], distances[i, a] - distances[i, b]
                        cell[0], cell[3] = speaker[x[i]] != speaker[y[a]], speaker[y[a]]
                        cell[1], cell[2] = phone[y[a]], phone[y[b]]
                        cell[4] += (np.sign(gap) + 1) / 2
                        cell[5] += 1
    rows = cells.reshape(-1, 6)
    rows = rows[rows[:, 5] > 0]
    rows[:, 4] /= rows[:, 5]
    return rows[:, :5]
