"""From a path through CTC's outputs to words and symbols with times."""

from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpc_speech.model.vocabulary import Vocabulary

# CTC marks a symbol at one or two positions. It is taken to reach halfway to its neighbours.
REACH = 0.06  # seconds, at most, into a pause between words


class Span(NamedTuple):
    start: float  # seconds into the utterance
    end: float
    text: str
    confidence: float


class Timed(NamedTuple):
    words: list[Span]
    symbols: list[Span]


def time_path(
    path: Tensor, probabilities: Tensor, vocabulary: Vocabulary, step: float, duration: float
) -> Timed:
    """`path` has an output for each position, `step` seconds apart, and `probabilities` has that output's."""
    numbers, counts = path.unique_consecutive(return_counts=True)
    peaks = torch.segment_reduce(probabilities, "max", lengths=counts).numpy()
    ends = counts.cumsum(0).numpy() * step
    starts = ends - counts.numpy() * step
    texts = np.array([*vocabulary.symbols, ""], object)[numbers.numpy()]
    is_symbol = (texts != "") & (texts != " ")
    word_numbers = np.cumsum(texts == " " if vocabulary.kind == "characters" else is_symbol)[is_symbol]
    starts, ends = _widened(starts[is_symbol], ends[is_symbol], word_numbers, duration)
    symbols = list(map(Span, starts.tolist(), ends.tolist(), texts[is_symbol], peaks[is_symbol].tolist()))

    words = groupby(zip(word_numbers, texts[is_symbol], strict=True), key=lambda pair: pair[0])
    spellings = [[text for _, text in pairs] for _, pairs in words]
    return Timed(as_words(symbols, [("".join(each), len(each)) for each in spellings]), symbols)


def as_words(symbols: list[Span], words: list[tuple[str, int]]) -> list[Span]:
    """From each word's text and its number of symbols. A word is as sure as the least sure of those."""
    spans = []
    remaining = iter(symbols)
    for text, count in words:
        own = list(islice(remaining, count))
        spans.append(Span(own[0].start, own[-1].end, text, min(symbol.confidence for symbol in own)))
    return spans


def _widened(
    starts: np.ndarray, ends: np.ndarray, word_numbers: np.ndarray, duration: float
) -> tuple[np.ndarray, np.ndarray]:
    """The symbols of a word meet. Between words, a gap that neither reaches across is a pause."""
    middles = (ends[:-1] + starts[1:]) / 2
    reach = np.where(np.diff(word_numbers) == 0, np.inf, REACH)
    first = starts[:1] - REACH
    last = ends[-1:] + REACH
    wider_starts = np.concatenate([first, np.maximum(middles, starts[1:] - reach)])
    wider_ends = np.concatenate([np.minimum(middles, ends[:-1] + reach), last])
    return wider_starts.clip(0, duration).round(2), wider_ends.clip(0, duration).round(2)
