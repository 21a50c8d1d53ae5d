"""A fine-tuned model's transcripts or classes, and their error rates."""

import logging
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
from tqdm import tqdm

from cpc_speech.data.corpus import Corpus
from cpc_speech.data.sources.columns import is_transcript_name
from cpc_speech.data.system.files import atomic, read_lines
from cpc_speech.data.system.locks import writing_to
from cpc_speech.data.table import Table, hash_texts
from cpc_speech.model.audio import AudioError
from cpc_speech.model.errors import InputError
from cpc_speech.model.recogniser import Recogniser
from cpc_speech.model.vocabulary import Vocabulary
from cpc_speech.validation.threads import map_in_threads

log = logging.getLogger("cpc")

PREDICTIONS = "predictions.tsv"
ORIGINS = ".predicted.npy"  # for each of its lines, a hash of the audio's path and one of its content
MAX_NAMED = 10


def write_predictions(model: Recogniser, corpus: Corpus, folder: str | Path) -> dict[str, tuple[int, int]]:
    """Writes `predictions.tsv`. Returns the edits and the references' length, where there are references."""
    out = Path(folder)
    table = corpus.table
    with writing_to(out):
        _refuse_another_corpus(out, table)
        predictions = _predict_all(model, corpus)
        with atomic(out / PREDICTIONS) as file:
            file.writelines(f"{table.id[row]}\t{text}\n".encode() for row, text in predictions.items())
        with atomic(out / ORIGINS) as file:
            np.save(file, _origins(table)[list(predictions)])

    empty = sum(not model.vocabulary.split(text) for text in predictions.values())
    if 2 * empty > len(predictions):
        log.warning(
            "%s of %s predictions are empty, as is usual early in CTC training. Fine-tune for longer.",
            f"{empty:,}",
            f"{len(predictions):,}",
        )
    return _score(model.vocabulary, predictions, corpus)


def _predict_all(model: Recogniser, corpus: Corpus) -> dict[int, str]:
    """By row of the table, without the rows whose audio turns out to be bad."""
    table = corpus.table

    def predict(row: int) -> str | AudioError:
        try:
            return model.predict(table.read(row))
        except AudioError as error:
            return error

    predictions = {}
    with map_in_threads(model, predict, range(len(table))) as results:
        bar = tqdm(results, "Predicting", len(table), leave=False, unit="utterance", delay=1, disable=None)
        for row, result in enumerate(bar):
            if isinstance(result, AudioError):
                corpus.bad_files.add({table.file[row]: result.reason})
            else:
                predictions[row] = result
    return predictions


def _origins(table: Table) -> np.ndarray:
    return np.stack([hash_texts(table.file), table.keys()], 1)


def _refuse_another_corpus(out: Path, table: Table) -> None:
    """Predictions are replaced only by those of the same utterances, which may have moved or been edited."""
    if not (out / PREDICTIONS).exists():
        return
    ids = {line.partition("\t")[0] for line in read_lines(out / PREDICTIONS) if line.strip()}
    is_same = ids <= set(table.id.tolist())
    with suppress(OSError, ValueError, EOFError):  # without the origins, the ids have to do
        before, now = np.load(out / ORIGINS), _origins(table)
        has_same_path = np.isin(before[:, 0], now[:, 0])
        has_same_content = np.isin(before[:, 1], now[:, 1])
        is_same = is_same and bool((has_same_path | has_same_content).all())
    if not is_same:
        raise InputError(
            f"{out / PREDICTIONS} holds predictions for audio that is not in this corpus: "
            "choose another out, or delete that file"
        )


def _references(vocabulary: Vocabulary, table: Table) -> np.ndarray | None:
    """Corpora name their transcripts differently, so `text` stands in for the name that the model knows."""
    columns = ("speaker", "recording", *table.label_names)
    if vocabulary.label in columns:
        return table.labels(vocabulary.label)
    if is_transcript_name(vocabulary.label) and "text" in columns:
        return table.labels("text")
    return None


def _score(vocabulary: Vocabulary, predictions: dict[int, str], corpus: Corpus) -> dict[str, tuple[int, int]]:
    references = _references(vocabulary, corpus.table)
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
