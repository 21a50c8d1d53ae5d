"""A score with its confidence interval."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

RESAMPLES = 300


class Score(NamedTuple):
    value: float
    low: float  # of the 95% interval
    high: float


def with_interval(statistic: Callable[[np.ndarray], float], utterances: int) -> Score:
    """Bootstrap over utterances, since frames of one are not independent. `statistic` takes their weights."""
    random = np.random.default_rng(0)
    resampled = []
    for _ in range(RESAMPLES):
        drawn = random.integers(utterances, size=utterances)
        resampled.append(statistic(np.bincount(drawn, minlength=utterances)))
    low, high = np.nanpercentile(resampled, [2.5, 97.5])
    return Score(statistic(np.ones(utterances)), float(low), float(high))
