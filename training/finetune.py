"""What fine-tuning adds to a run: whole utterances, with labels."""

import logging
from itertools import pairwise

import numpy as np

from cpc_speech.configs.schema import Config
from cpc_speech.data.plan import WindowShape
from cpc_speech.data.split import Split, split_corpus
from cpc_speech.data.table import Table
from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import SAMPLE_RATE
from cpc_speech.model.vocabulary import Vocabulary

log = logging.getLogger("cpc")

LONGEST_SECONDS, BUCKETS, MAX_NAMED = 59, 16, 10  # from a minute on, the split would cut an utterance


def _usable(table: Table, vocabulary: Vocabulary, hop: int) -> Table:
    needed = np.zeros(len(table), int)
    for row, text in enumerate(table.labels(vocabulary.label)):
        symbols = vocabulary.split(text)
        needed[row] = len(symbols) + sum(a == b for a, b in pairwise(symbols))  # a blank parts repeats
    faults = {
        f"whose {vocabulary.label} is empty": needed == 0,
        f"whose {vocabulary.label} is too long for the audio": needed > table.length // hop,
        f"longer than {LONGEST_SECONDS} s": table.length > LONGEST_SECONDS * SAMPLE_RATE,
    }
    for fault, rows in faults.items():
        if rows.any():
            names = ", ".join(table.id[rows][:MAX_NAMED]) + (", ..." if rows.sum() > MAX_NAMED else "")
            log.warning("Leaving out %d utterances %s: %s", rows.sum(), fault, names)
    return table[~np.any(list(faults.values()), 0)]


def labelled_split(
    corpus: Table, valid: Table | None, config: Config
) -> tuple[Split, WindowShape, Vocabulary]:
    assert config.label
    kind, hop = (
        config.finetune.targets or ("characters" if config.label == "text" else "classes"),
        config.model.hop,
    )
    vocabulary = Vocabulary(label=config.label, kind=kind)
    tables = [_usable(table, vocabulary, hop) for table in (corpus, valid) if table is not None]
    symbols = {
        symbol for table in tables for text in table.labels(config.label) for symbol in vocabulary.split(text)
    }
    if len(tables[0]) < 2 or not len(tables[-1]) or len(symbols) < 2:
        raise InputError(
            f"label={config.label} needs at least two usable utterances and two different {kind}"
        )
    longest = max(int(table.length.max()) for table in tables)
    shape = WindowShape(-(-longest // hop) * hop, hop, hop, 0, BUCKETS, config.augment.speed)
    split = split_corpus(tables[0], tables[1] if valid is not None else None, shape)
    log.info("Labels: %d %s of %s", len(symbols), kind, config.label)
    return split, shape, Vocabulary(label=config.label, kind=kind, symbols=tuple(sorted(symbols)))
