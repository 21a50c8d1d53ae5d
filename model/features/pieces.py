"""Long audio is taken in equal pieces, which bounds memory."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from cpc_speech.model.settings import SAMPLE_RATE, round_up

LONGEST_PIECE = 30 * SAMPLE_RATE
MARGIN = SAMPLE_RATE  # heard on either side of a piece, by a network that keeps no state

Frames = TypeVar("Frames", np.ndarray, Tensor)


class Piece(NamedTuple):
    own: slice  # its samples
    heard: slice  # the same with their margins
    is_last: bool

    def own_frames(self, hop: int) -> slice:
        """Among the frames of what is heard, at one frame per `hop` samples."""
        first = (self.own.start - self.heard.start) // hop
        return slice(first, None if self.is_last else (self.own.stop - self.heard.start) // hop)


def cut(samples: int, hop: int, longest: int | None = None) -> Iterator[Piece]:
    """At least one piece. All but the last are a whole number of hops."""
    count = max(1, math.ceil(samples / min(LONGEST_PIECE, longest or LONGEST_PIECE)))
    size = max(hop, round_up(math.ceil(samples / count), hop))
    margin = round_up(MARGIN, hop)
    for start in range(0, max(samples, 1), size):
        end = min(samples, start + size)
        heard = slice(max(0, start - margin), min(samples, end + margin))
        yield Piece(slice(start, end), heard, is_last=end == samples)


def without_margins(samples: int | None, hop: int) -> int | None:
    return samples and samples - 2 * round_up(MARGIN, hop)


def in_pieces(
    work: Callable[[np.ndarray], Frames],
    read: Callable[[int, int], np.ndarray],
    samples: int,
    hop: int,
    frame: int,
    longest_input: int | None = None,
) -> Iterator[Frames]:
    """The frames that `work` gives for each piece, one per `frame` samples, without those of the margins.

    `longest_input` is the most samples that `work` can take, margins included.
    """
    for piece in cut(samples, hop, without_margins(longest_input, hop)):
        yield work(read(piece.heard.start, piece.heard.stop))[piece.own_frames(frame)]
