"""Dynamic time warping over many short pairs at once."""

import numpy as np
import torch

FRAMES_AT_ONCE = 16_000  # gathered from the features
CELLS_AT_ONCE = 1_000_000  # of the cost tables that are walked together


def _angles(
    frames: torch.Tensor, first: np.ndarray, rows: int, other: np.ndarray, columns: int
) -> torch.Tensor:
    """`[pairs, rows, columns]`, from 0 for one direction to 1 for opposite ones."""
    size = max(1, FRAMES_AT_ONCE // (rows + columns))

    def gather(starts: np.ndarray, count: int) -> torch.Tensor:
        index = (torch.from_numpy(starts)[:, None] + torch.arange(count)).clamp(max=len(frames) - 1)
        return frames.index_select(0, index.flatten()).view(len(starts), count, -1)

    cosines = [
        gather(first[at : at + size], rows) @ gather(other[at : at + size], columns).mT
        for at in range(0, len(first), size)
    ]
    return torch.cat(cosines).clamp(-1, 1).acos() / torch.pi


def _walk(costs: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The mean cost of each cheapest path through `[rows, columns, pairs]`, by anti-diagonals."""
    height, width, pairs = costs.shape
    total = np.full((height + 1, width + 1, pairs), np.inf, np.float32)
    total[0, 0] = 0
    steps = np.zeros(total.shape, np.float32)
    for diagonal in range(height + width - 1):
        i = np.arange(max(0, diagonal - width + 1), min(height, diagonal + 1))
        j = diagonal - i
        best, taken = total[i, j], steps[i, j]
        for before in ((i + 1, j), (i, j + 1)):
            other = total[before]
            taken = np.where(other < best, steps[before], taken)
            best = np.minimum(best, other)
        total[i + 1, j + 1], steps[i + 1, j + 1] = best + costs[i, j], taken + 1
    ends = rows, columns, np.arange(pairs)
    return total[ends] / steps[ends]


def dtw_distances(
    frames: torch.Tensor, starts: np.ndarray, lengths: np.ndarray, pairs: np.ndarray
) -> np.ndarray:
    """The angular DTW distance of each pair. Item n is `lengths[n]` unit vectors from `starts[n]`."""
    distances = np.empty(len(pairs), np.float32)
    padded = -(-lengths[pairs] // 4) * 4
    shapes = padded[:, 0] * (padded.max() + 1) + padded[:, 1]
    order = np.argsort(shapes, kind="stable")
    for alike in np.split(order, np.flatnonzero(np.diff(shapes[order])) + 1):
        rows, columns = padded[alike[0]].tolist()
        size = max(1, CELLS_AT_ONCE // (rows * columns))
        for at in range(0, len(alike), size):
            first, second = pairs[alike[at : at + size]].T
            costs = (
                _angles(frames, starts[first], rows, starts[second], columns).permute(1, 2, 0).contiguous()
            )
            distances[alike[at : at + size]] = _walk(costs.numpy(), lengths[first], lengths[second])
    return distances
