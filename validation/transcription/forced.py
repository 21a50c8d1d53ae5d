"""Forced alignment: the likeliest path through CTC's outputs that spells a given transcript."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from rapidfuzz.distance import Levenshtein
from torch import Tensor
from torchaudio.functional import forced_align

# Viterbi's memory is the positions times the symbols, so a long recording is aligned in pieces.
WHOLE_CELLS = 10_000_000  # about two minutes of speech
MOST_CELLS = 500_000_000
PIECE_POSITIONS = 1500
ANCHOR = 10  # symbols in a row on which the transcript and greedy decoding agree


class AlignmentError(Exception):
    """This transcript cannot be laid over this audio."""


def forced_path(log_probabilities: Tensor, targets: list[int]) -> Tensor:
    """One output for each of `[positions, outputs]`. The blank is the last."""
    is_short = len(log_probabilities) * len(targets) <= WHOLE_CELLS
    anchors = (
        []
        if is_short
        else list(_anchors(log_probabilities.argmax(1), targets, log_probabilities.shape[1] - 1))
    )
    cuts = [(0, 0), *anchors, (len(log_probabilities), len(targets))]
    pieces = [
        _viterbi(log_probabilities[first:end], targets[first_symbol:end_symbol])
        for (first, first_symbol), (end, end_symbol) in pairwise(cuts)
    ]
    return torch.cat(pieces)


def _anchors(greedy: Tensor, targets: list[int], blank: int) -> Iterator[tuple[int, int]]:
    """Places to cut: a position, and the symbol of the transcript that surely begins there."""
    numbers, counts = greedy.unique_consecutive(return_counts=True)
    is_symbol = numbers != blank
    positions = (counts.cumsum(0) - counts)[is_symbol].tolist()
    latest = latest_symbol = 0
    for match in Levenshtein.editops(numbers[is_symbol].tolist(), targets).as_matching_blocks():
        for offset in range(ANCHOR // 2, match.size - ANCHOR // 2 + 1):
            position = positions[match.a + offset]
            symbol = match.b + offset
            # Equal symbols need a blank between them, which a cut would not ensure.
            is_far_enough = position - latest >= max(PIECE_POSITIONS, 2 * (symbol - latest_symbol))
            if is_far_enough and targets[symbol] != targets[symbol - 1]:
                yield position, symbol
                latest, latest_symbol = position, symbol


def _viterbi(log_probabilities: Tensor, targets: list[int]) -> Tensor:
    positions, outputs = log_probabilities.shape
    repeats = sum(first == second for first, second in pairwise(targets))
    if len(targets) + repeats > positions:
        raise AlignmentError("its transcript is too long for its audio")
    if len(targets) * positions > MOST_CELLS:
        raise AlignmentError("the model hears nothing like its transcript for many minutes on end")
    path, _ = forced_align(log_probabilities[None], torch.tensor([targets]), blank=outputs - 1)
    return path[0]
