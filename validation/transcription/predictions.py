"""A fine-tuned model's transcripts or classes, and their error rates."""

import logging
from collections import Counter
from pathlib import Path

from torch import Tensor

from cpc_speech.data.corpus import Corpus
from cpc_speech.data.sources.columns import is_transcript_name
from cpc_speech.data.system.files import atomic, read_lines
from cpc_speech.data.system.locks import writing_to
from cpc_speech.data.table import Table
from cpc_speech.model.errors import InputError
from cpc_speech.model.recogniser import Recogniser
from cpc_speech.model.vocabulary import Vocabulary
from cpc_speech.validation.transcription.corpus import (
    are_among,
    map_logits,
    references_of,
    times_of,
    write_origins,
)
from cpc_speech.validation.transcription.timed_files import SYMBOLS, WORDS, write_ctm, write_textgrids
from cpc_speech.validation.transcription.times import Timed

log = logging.getLogger("cpc")

PREDICTIONS = "predictions.tsv"
ORIGINS = ".predicted.npy"
MAX_NAMED = 10


def write_predictions(
    model: Recogniser, corpus: Corpus, folder: str | Path, textgrids: bool = False
) -> dict[str, tuple[int, int]]:
    """Writes `predictions.tsv`, and for transcripts `words.ctm`.

    Returns the edits and the references' length, where there are references.
    """
    out = Path(folder)
    table = corpus.table
    if textgrids and not model.head.is_ctc:
        raise InputError("textgrids needs a model that transcribes, and this one was fine-tuned on classes")

    def predict(row: int, logits: Tensor) -> tuple[str, Timed | None]:
        text = model.head.decode(logits)
        if not model.head.is_ctc:
            return text, None
        timed = times_of(logits.argmax(1), logits, model, int(table.end[row] - table.start[row]))
        return text, timed if textgrids else timed._replace(symbols=[])

    with writing_to(out):
        _refuse_other_results(out, table)
        results = map_logits(model, corpus, list(range(len(table))), predict)
        predictions = {row: text for row, (text, _) in results.items()}
        with atomic(out / PREDICTIONS) as file:
            file.writelines(f"{table.id[row]}\t{text}\n".encode() for row, text in predictions.items())
        write_origins(out / ORIGINS, table[list(predictions)])
        if timed := {row: each for row, (_, each) in results.items() if each}:
            write_ctm(out / WORDS, table, {row: each.words for row, each in timed.items()})
        if textgrids:
            write_textgrids(out / "textgrids", table, timed)

    empty = sum(not model.vocabulary.split(text) for text in predictions.values())
    if 2 * empty > len(predictions):
        log.warning(
            "%s of %s predictions are empty, as is usual early in CTC training. Fine-tune for longer.",
            f"{empty:,}",
            f"{len(predictions):,}",
        )
    return _score(model.vocabulary, predictions, corpus)


def _refuse_other_results(out: Path, table: Table) -> None:
    """Predictions are replaced only by those of the same utterances."""
    has_predictions = (out / PREDICTIONS).exists()
    has_times = (out / WORDS).exists() or (out / "textgrids").exists()
    if (out / SYMBOLS).exists() or (has_times and not has_predictions):
        raise InputError(f"{out} holds times that predict did not write: choose another out")
    if not has_predictions:
        return
    ids = {line.partition("\t")[0] for line in read_lines(out / PREDICTIONS) if line.strip()}
    if not (ids <= set(table.id.tolist()) and are_among(out / ORIGINS, table)):
        raise InputError(
            f"{out / PREDICTIONS} holds predictions for audio that is not in this corpus: "
            "choose another out, or delete that file"
        )


def _score(vocabulary: Vocabulary, predictions: dict[int, str], corpus: Corpus) -> dict[str, tuple[int, int]]:
    references = references_of(vocabulary, corpus.table)
    if references is None:
        hint = (
            " data.transcripts or data.text_column gives one." if is_transcript_name(vocabulary.label) else ""
        )
        log.info("Nothing is scored, since the corpus has no column %s.%s", vocabulary.label, hint)
        return {}
    scored = [row for row in predictions if vocabulary.split(references[row])]
    unscored = sorted(predictions.keys() - set(scored))
    if unscored:
        log.warning(
            "%s of %s utterances are not scored, since their %s is empty: %s%s",
            f"{len(unscored):,}",
            f"{len(predictions):,}",
            vocabulary.label,
            ", ".join(corpus.table.id[unscored[:MAX_NAMED]]),
            ", ..." if len(unscored) > MAX_NAMED else "",
        )
    if not scored:
        return {}
    if corpus.bad_files.reasons:
        log.warning("%s bad files are not scored.", f"{len(corpus.bad_files.reasons):,}")
    log.info("Scored %s utterances.", f"{len(scored):,}")
    _warn_of_unknown_symbols(vocabulary, references[scored].tolist())
    return vocabulary.errors([predictions[row] for row in scored], references[scored].tolist())


def _warn_of_unknown_symbols(vocabulary: Vocabulary, references: list[str]) -> None:
    counts = Counter(symbol for text in references for symbol in vocabulary.split(text) if symbol != " ")
    unknown = Counter({symbol: count for symbol, count in counts.items() if symbol not in vocabulary.numbers})
    if not unknown:
        return
    known_in_any_case = {symbol.casefold() for symbol in vocabulary.symbols}
    in_other_case = sum(count for symbol, count in unknown.items() if symbol.casefold() in known_in_any_case)
    log.warning(
        "The model cannot write %s of the references' %s %s, which count as errors: %s%s.%s",
        f"{unknown.total():,}",
        f"{counts.total():,}",
        vocabulary.kind,
        ", ".join(repr(symbol) for symbol, _ in unknown.most_common(MAX_NAMED)),
        " and others" if len(unknown) > MAX_NAMED else "",
        " It learnt most of them in the other letter case." if 2 * in_other_case > unknown.total() else "",
    )
