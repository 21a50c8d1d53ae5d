"""What `predict` and `align` share: a pass over a corpus, its transcripts, and a folder for the results."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from cpc_speech.data.corpus import Corpus
from cpc_speech.data.sources.columns import is_transcript_name
from cpc_speech.data.system.files import atomic
from cpc_speech.data.table import Table, hash_texts
from cpc_speech.model.audio import AudioError
from cpc_speech.model.recogniser import Recogniser
from cpc_speech.model.settings import SAMPLE_RATE
from cpc_speech.model.vocabulary import Vocabulary
from cpc_speech.validation.threads import map_in_threads
from cpc_speech.validation.transcription.times import Timed, time_path

Result = TypeVar("Result")


def map_logits(
    model: Recogniser, corpus: Corpus, rows: list[int], use: Callable[[int, Tensor], Result]
) -> dict[int, Result]:
    """`use(row, logits)` by row of the table, without the rows whose audio turns out to be bad."""
    table = corpus.table

    def work(row: int) -> Result | AudioError:
        try:
            blocks = model.blocks(
                lambda start, end: table.read(row, start, end - start), int(table.end[row] - table.start[row])
            )
            return use(row, torch.from_numpy(np.concatenate(list(blocks))))
        except AudioError as error:
            return error

    found = {}
    with map_in_threads(model, work, rows) as results:
        bar = tqdm(results, "Transcribing", len(rows), leave=False, unit="utterance", delay=1, disable=None)
        for row, result in zip(rows, bar, strict=True):
            if isinstance(result, AudioError):
                corpus.bad_files.add({table.file[row]: result.reason})
            else:
                found[row] = result
    return found


def times_of(path: Tensor, logits: Tensor, model: Recogniser, samples: int) -> Timed:
    probabilities = logits.softmax(1).gather(1, path[:, None])[:, 0]
    return time_path(
        path, probabilities, model.vocabulary, model.network.hop / SAMPLE_RATE, samples / SAMPLE_RATE
    )


def references_of(vocabulary: Vocabulary, table: Table) -> np.ndarray | None:
    """Corpora name their transcripts differently, so `text` stands in for the name that the model knows."""
    columns = ("speaker", "recording", *table.label_names)
    if vocabulary.label in columns:
        return table.labels(vocabulary.label)
    if is_transcript_name(vocabulary.label) and "text" in columns:
        return table.labels("text")
    return None


def _origins(table: Table) -> np.ndarray:
    """For each utterance, a hash of its audio's path and one of its content."""
    return np.stack([hash_texts(table.file), table.keys()], 1)


def write_origins(path: Path, table: Table) -> None:
    with atomic(path) as file:
        np.save(file, _origins(table))


def are_among(origins: Path, table: Table) -> bool:
    """Whether the utterances of earlier results are in the table. They may have moved or been edited."""
    with suppress(OSError, ValueError, EOFError):
        before, now = np.load(origins), _origins(table)
        has_same_path = np.isin(before[:, 0], now[:, 0])
        has_same_content = np.isin(before[:, 1], now[:, 1])
        return bool((has_same_path | has_same_content).all())
    return True
