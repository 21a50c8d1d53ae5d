"""A score with its confidence interval."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

RESAMPLES = 300


class Score(NamedTuple):
    value: float
    low: float  # of the 95% interval
    high: float


def with_interval(statistic: Callable[[np.ndarray], float], units: int) -> Score:
    """Bootstrap over independent units, such as utterances or speakers. `statistic` takes their weights."""
    random = np.random.default_rng(0)
    resampled = []
    for _ in range(RESAMPLES):
        drawn = random.integers(units, size=units)
        resampled.append(statistic(np.bincount(drawn, minlength=units)))
    low, high = np.nanpercentile(resampled, [2.5, 97.5])
    return Score(statistic(np.ones(units)), float(low), float(high))
