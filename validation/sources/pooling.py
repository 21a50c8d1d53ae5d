"""An utterance's mean frame.

Features that are mean-normalised per utterance have a mean of zero, but for rounding. Whatever then
standardises that mean, or scales it to unit length, would make the rounding errors look like a signal.
"""

from collections.abc import Iterable

import numpy as np

from cpc_speech.model.errors import InputError

ROUNDING = 1e-4  # of a dimension's root mean square: a smaller mean counts as zero


class FrameMean:
    """The mean of frames that arrive in blocks."""

    def __init__(self) -> None:
        self.count = 0
        self.total = np.zeros(1)
        self.squares = np.zeros(1)

    def add(self, block: np.ndarray) -> None:
        self.count += len(block)
        self.total = self.total + block.sum(0, np.float64)
        self.squares = self.squares + np.einsum("td,td->d", block, block)

    def value(self) -> np.ndarray:
        count = max(1, self.count)
        mean = self.total / count
        is_rounding = np.abs(mean) < ROUNDING * np.sqrt(self.squares / count)
        return np.where(is_rounding, 0, mean).astype(np.float32)


def embedding(blocks: Iterable[np.ndarray], name: str) -> np.ndarray:
    """The mean frame at unit length, or zeros if no frame differs from zero. `name` is the source's."""
    mean = FrameMean()
    for block in blocks:
        mean.add(block)
    vector = mean.value()
    if vector.any():
        return vector / np.linalg.norm(vector)
    if mean.squares.any():
        raise InputError(
            f"{name} has a mean of zero over an utterance, so it gives no embedding: "
            "use features that are not mean-normalised, such as checkpoint=mfcc"
        )
    return vector
