"""A fine-tuned model's transcripts or classes."""

from pathlib import Path

from tqdm import tqdm

from cpc_speech.data.corpus import Corpus
from cpc_speech.data.files import atomic
from cpc_speech.data.locks import writing_to
from cpc_speech.model.audio import AudioError
from cpc_speech.model.objectives.supervised import Supervised
from cpc_speech.validation.threads import side_by_side


def write_predictions(model: Supervised, corpus: Corpus, folder: str | Path) -> dict[str, tuple[int, int]]:
    """Writes `predictions.tsv`. Returns the edits and the truth's length, where there are labels."""
    out = Path(folder)
    table, vocabulary, predictions = corpus.table, model.vocabulary, {}

    def predict(row: int) -> str | AudioError:
        try:
            return model.predict(table.read(row))
        except AudioError as error:
            return error

    with writing_to(out), side_by_side(model, predict, range(len(table))) as results:
        bar = tqdm(results, "Predicting", len(table), False, unit="utterance", delay=1, disable=None)
        for row, result in enumerate(bar):
            if isinstance(result, AudioError):
                corpus.bad_files.add({table.file[row]: result.reason})
            else:
                predictions[row] = result
        with atomic(out / "predictions.tsv") as file:
            file.writelines(f"{table.id[row]}\t{text}\n".encode() for row, text in predictions.items())
    if vocabulary.label not in ("speaker", "recording", *table.label_names):
        return {}
    truths = table.labels(vocabulary.label)
    known = [row for row in predictions if truths[row].strip()]
    return vocabulary.errors([predictions[row] for row in known], truths[known].tolist()) if known else {}
