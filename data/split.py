"""The held-out split. It depends on the table alone, so that runs with other seeds compare."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from cpc_speech.data.batches.plan import WindowShape
from cpc_speech.data.table import Table, number_texts
from cpc_speech.model.audio import MIXED
from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import SAMPLE_RATE

log = logging.getLogger("cpc")

ONE_IN = 20
LONG = 60 * SAMPLE_RATE


def hold_out(table: Table, one_in: int = ONE_IN) -> tuple[Table, Table]:
    """Return the training and held-out parts: one utterance in `one_in`, spread over the speakers.

    A long recording gives its end instead, since it may be all there is of its speaker. Large
    corpora give a smaller share, so that about an hour is held out.
    """
    one_in = max(one_in, int(table.hours))
    takes = table.takes()
    _, one_per_take = np.unique(takes, return_index=True)  # in the hashes' order, which is random
    gives_end = (table.length >= LONG) | (len(one_per_take) == 1)

    candidates = one_per_take[~gives_end[one_per_take]]
    by_speaker = candidates[np.argsort(number_texts(table.speaker)[candidates], kind="stable")]
    first_held = min(one_in, len(by_speaker)) // 2
    held_whole = np.isin(takes, takes[by_speaker[first_held::one_in]])

    least_end = np.minimum(table.length // 4, 3 * SAMPLE_RATE)
    end_length = np.maximum(table.length // one_in, least_end)
    border = np.where(gives_end, table.end - end_length, table.end)
    train = replace(table, end=border)[~held_whole]
    valid = replace(table, start=np.where(gives_end, border, table.start))[held_whole | gives_end]
    return train, valid


def _without(table: Table, other: Table) -> Table:
    """The rows of `table` that share no audio with `other`."""
    keep = ~np.isin(table.keys(), other.keys())
    for row in np.flatnonzero(keep & np.isin(table.digest, other.digest)):
        overlaps = (other.start < table.end[row]) & (other.end > table.start[row])
        if table.channel[row] != MIXED:
            overlaps &= (other.channel == MIXED) | (other.channel == table.channel[row])
        keep[row] = not (overlaps & (other.digest == table.digest[row])).any()
    return table[keep]


@dataclass(frozen=True)
class Split:
    train: Table
    valid: Table
    seen: np.ndarray  # keys of the utterances that training hears any of

    def listing(self) -> bytes:
        """The held-out audio. Everything else in the corpus is training audio."""
        rows = zip(self.valid.id, self.valid.start / SAMPLE_RATE, self.valid.end / SAMPLE_RATE, strict=True)
        return "".join(f"{name}\t{start}\t{end}\n" for name, start, end in rows).encode()


def _long_enough(table: Table, shape: WindowShape, name: str) -> Table:
    short = table.length < shape.shortest
    limit = f"{1000 * shape.shortest // SAMPLE_RATE} ms, the least that gives a prediction"
    if short.all():
        raise InputError(f"{name} has no usable audio: no utterance lasts {limit}")
    if not short.any():
        return table
    example = table.id[short][0]
    log.warning("Leaving out %d utterances, such as %s, shorter than %s.", short.sum(), example, limit)
    return table[~short]


def split_corpus(corpus: Table, valid: Table | None, shape: WindowShape) -> Split:
    """Hold out `valid` if it is given, and else a part of `corpus`."""
    corpus = _long_enough(corpus, shape, "corpus")
    if valid is None:
        train, valid = hold_out(corpus)
        # A held-out utterance is heard all the same if a copy of it is trained on.
        unheard = np.setdiff1d(valid.keys(), train.keys())
        seen = np.setdiff1d(corpus.keys(), unheard)
    else:
        train = _without(corpus, valid)
        seen = train.keys()
        if not len(train):
            raise InputError("valid_corpus holds all of corpus, which leaves nothing to train on")
        if len(train) < len(corpus):
            log.info(
                "%d utterances are in valid_corpus too, and are not trained on.", len(corpus) - len(train)
            )
    return Split(_long_enough(train, shape, "corpus"), _long_enough(valid, shape, "the held-out set"), seen)
