"""What fine-tuning adds to a run: whole utterances, with labels."""

import logging
from itertools import pairwise

import numpy as np

from cpc_speech.configs.schema import Config
from cpc_speech.data.batches.plan import WindowShape
from cpc_speech.data.sources.columns import is_transcript_name
from cpc_speech.data.sources.formats.headerless import holds_sentences
from cpc_speech.data.split import Split, split_corpus
from cpc_speech.data.table import Table
from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import SAMPLE_RATE, round_up
from cpc_speech.model.vocabulary import Kind, Vocabulary

log = logging.getLogger("cpc")

LONGEST_SECONDS = 59  # from a minute on, the split would cut an utterance
LENGTH_BUCKETS = 16
MAX_NAMED = 10
HOW_TO_GIVE_TRANSCRIPTS = (
    "Set data.transcripts to a file of ids and texts, or to the suffix of a file beside each recording, "
    "such as .txt; or set data.text_column to a column of the manifest"
)


def labelled_split(
    corpus: Table, valid: Table | None, config: Config, hop: int
) -> tuple[Split, WindowShape, Vocabulary]:
    assert config.label
    label = config.label
    _require_labels(corpus, label, "corpus")
    kind = config.finetune.targets or _usual_kind(corpus, label)
    splitter = Vocabulary(label=label, kind=kind)
    corpus = _usable(corpus, splitter, hop)
    tables = [corpus]
    if valid is not None:
        _require_labels(valid, label, "valid_corpus")
        valid = _usable(valid, splitter, hop)
        tables.append(valid)

    symbols = {symbol for table in tables for text in table.labels(label) for symbol in splitter.split(text)}
    if len(corpus) < 2 or not all(map(len, tables)) or len(symbols) < 2:
        raise InputError(f"label={label} needs at least two usable utterances and two different {kind}")
    if kind == "classes":
        _check_classes(corpus, splitter, is_chosen=config.finetune.targets is not None)

    longest = max(int(table.length.max()) for table in tables)
    shape = WindowShape(round_up(longest, hop), hop, hop, 0, LENGTH_BUCKETS, config.augment.speed)
    split = split_corpus(corpus, valid, shape)
    log.info("Labels: %d %s of %s", len(symbols), kind, label)
    return split, shape, Vocabulary(label=label, kind=kind, symbols=tuple(sorted(symbols)))


def _require_labels(table: Table, label: str, setting: str) -> None:
    has_column = label in table.label_names
    if label == "text" and not (has_column and (table.labels(label) != "").any()):
        columns = f". Its columns are: {', '.join(table.label_names)}" if table.label_names else ""
        raise InputError(f"{setting} has no transcripts. {HOW_TO_GIVE_TRANSCRIPTS}{columns}")
    if not has_column and is_transcript_name(label) and "text" in table.label_names:
        raise InputError(
            f"{setting} has no column {label!r}. label=text takes the transcripts under any name"
        )


def _usual_kind(table: Table, label: str) -> Kind:
    """Transcripts are spelt out, under whichever name the corpus has them."""
    is_text = "text" in table.label_names and np.array_equal(table.labels(label), table.labels("text"))
    return "characters" if is_text or is_transcript_name(label) else "classes"


def _check_classes(table: Table, splitter: Vocabulary, is_chosen: bool) -> None:
    """`is_chosen` says that the user asked for classes."""
    labels = table.labels(splitter.label)
    classes = {symbol for text in labels for symbol in splitter.split(text)}
    if 2 * len(classes) > len(table):
        raise InputError(
            f"label={splitter.label} gives {len(classes):,} classes for {len(table):,} utterances, "
            "too many to learn. If it holds transcripts, set finetune.targets to characters or tokens"
        )
    if not is_chosen and holds_sentences(labels):
        raise InputError(
            f"label={splitter.label} holds several words for each utterance. Set finetune.targets to "
            "characters or tokens to transcribe them, or to classes to choose among them"
        )


def _usable(table: Table, splitter: Vocabulary, hop: int) -> Table:
    """Without the utterances that cannot be learnt from, which are counted and named."""
    positions_needed = np.zeros(len(table), int)
    for row, text in enumerate(table.labels(splitter.label)):
        symbols = splitter.split(text)
        repeats = sum(first == second for first, second in pairwise(symbols))
        positions_needed[row] = len(symbols) + repeats  # CTC puts a blank between equal symbols
    faults = {
        f"whose {splitter.label} is empty": positions_needed == 0,
        f"whose {splitter.label} is too long for the audio": positions_needed > table.length // hop,
        f"longer than {LONGEST_SECONDS} s": table.length > LONGEST_SECONDS * SAMPLE_RATE,
    }
    for fault, rows in faults.items():
        if rows.any():
            names = ", ".join(table.id[rows][:MAX_NAMED]) + (", ..." if rows.sum() > MAX_NAMED else "")
            log.warning("Leaving out %d utterances %s: %s", rows.sum(), fault, names)
    return table[~np.any(list(faults.values()), axis=0)]
