"""A fine-tuned model lays a corpus's transcripts over its audio."""

import logging
import unicodedata
from collections import Counter
from pathlib import Path

from torch import Tensor

from cpc_speech.data.corpus import Corpus
from cpc_speech.data.system.locks import writing_to
from cpc_speech.data.table import Table
from cpc_speech.data.wording import counted, first_few
from cpc_speech.model.errors import InputError
from cpc_speech.model.recogniser import Recogniser
from cpc_speech.model.settings import SAMPLE_RATE
from cpc_speech.model.vocabulary import Vocabulary, normalise_words
from cpc_speech.validation.transcription.corpus import (
    are_among,
    map_logits,
    references_of,
    times_of,
    write_origins,
)
from cpc_speech.validation.transcription.forced import AlignmentError, forced_path
from cpc_speech.validation.transcription.timed_files import (
    SYMBOLS,
    WORDS,
    with_pauses,
    write_ctm,
    write_textgrids,
)
from cpc_speech.validation.transcription.times import Timed, as_words

log = logging.getLogger("cpc")

ORIGINS = ".aligned.npy"
MOST_UNKNOWN = 0.2  # of the transcripts' symbols

Spelling = tuple[str, list[str]]  # a word as the transcript has it, and in the model's symbols


def write_alignments(
    model: Recogniser, corpus: Corpus, folder: str | Path, textgrids: bool = False
) -> dict[str, Timed]:
    """Writes `words.ctm` and `symbols.ctm`, and returns the same by utterance id."""
    out = Path(folder)
    table = corpus.table
    transcripts = _spell_transcripts(model.vocabulary, table)

    def align(row: int, logits: Tensor) -> Timed | AlignmentError:
        try:
            return _align(model, logits, transcripts[row], int(table.end[row] - table.start[row]))
        except AlignmentError as error:
            return error

    with writing_to(out):
        _refuse_other_results(out, table)
        results = map_logits(model, corpus, list(transcripts), align)
        timed = {row: result for row, result in results.items() if isinstance(result, Timed)}
        failed = [f"{table.id[row]} ({error})" for row, error in results.items() if row not in timed]
        if not timed:
            raise InputError(f"no utterance could be aligned: {first_few(failed)}")
        if failed:
            log.warning("Leaving out %s: %s", counted(len(failed), "utterance"), first_few(failed))
        seconds = table.length / SAMPLE_RATE
        write_origins(out / ORIGINS, table[list(timed)])
        write_ctm(out / WORDS, table, {row: each.words for row, each in timed.items()})
        write_ctm(
            out / SYMBOLS,
            table,
            {row: with_pauses(each.symbols, seconds[row]) for row, each in timed.items()},
        )
        if textgrids:
            write_textgrids(out / "textgrids", table, timed)
    return {table.id[row]: each for row, each in timed.items()}


def _refuse_other_results(out: Path, table: Table) -> None:
    has_results = any((out / name).exists() for name in (WORDS, SYMBOLS, "textgrids"))
    if has_results and not ((out / ORIGINS).exists() and are_among(out / ORIGINS, table)):
        raise InputError(f"{out} holds times that align did not write for this corpus: choose another out")


def _align(model: Recogniser, logits: Tensor, words: list[Spelling], samples: int) -> Timed:
    numbers = model.vocabulary.numbers
    spaces = [numbers[" "]] if model.vocabulary.kind == "characters" and " " in numbers else []
    targets: list[int] = []
    for _, symbols in words:
        targets += [*(spaces if targets else []), *(numbers[symbol] for symbol in symbols)]
    path = forced_path(logits.log_softmax(1), targets)
    timed = times_of(path, logits, model, samples)
    return Timed(as_words(timed.symbols, [(text, len(symbols)) for text, symbols in words]), timed.symbols)


def _spell_transcripts(vocabulary: Vocabulary, table: Table) -> dict[int, list[Spelling]]:
    """By row, for the utterances that have any word which the model can write."""
    if vocabulary.kind == "classes":
        raise InputError("align needs a model that transcribes, and this one was fine-tuned on classes")
    texts = references_of(vocabulary, table)
    if texts is None:
        raise InputError(
            f"align needs transcripts, and the corpus has no column {vocabulary.label}. See data.transcripts"
        )
    unknown: Counter[str] = Counter()
    transcripts = {}
    for row, text in enumerate(texts):
        spelt = [(word, _spell(vocabulary, word, unknown)) for word in normalise_words(text)]
        if words := [(word, symbols) for word, symbols in spelt if symbols]:
            transcripts[row] = words
    known = sum(len(symbols) for words in transcripts.values() for _, symbols in words)
    examples = first_few([repr(symbol) for symbol, _ in unknown.most_common()])
    if unknown.total() > MOST_UNKNOWN * (known + unknown.total()):
        raise InputError(
            f"the model cannot write over a fifth of the transcripts' {vocabulary.kind}: {examples}"
        )
    if not transcripts:
        raise InputError(f"align needs transcripts, and every utterance's {vocabulary.label} is empty")
    if unknown:
        log.warning(
            "Passing over %s that the model cannot write: %s", counted(unknown.total(), "symbol"), examples
        )
    if missing := [name for row, name in enumerate(table.id) if row not in transcripts]:
        log.warning(
            "Leaving out %s with no transcript: %s", counted(len(missing), "utterance"), first_few(missing)
        )
    return transcripts


def _spell(vocabulary: Vocabulary, word: str, unknown: Counter[str]) -> list[str]:
    """A letter may be known in its other case. Punctuation that the model lacks is not spoken anyway."""
    symbols = []
    for symbol in vocabulary.split(word):
        cases = [symbol, symbol.lower(), symbol.upper()] if vocabulary.kind == "characters" else [symbol]
        if known := [each for each in cases if each in vocabulary.numbers]:
            symbols.append(known[0])
        elif not all(unicodedata.category(character).startswith("P") for character in symbol):
            unknown[symbol] += 1
    return symbols
