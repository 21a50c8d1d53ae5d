"""Tables without a header, such as the file lists of speech synthesis. Their columns are named by number."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cpc_speech.configs.data import DataSettings
from cpc_speech.data.sources.columns import first_named, interpret
from cpc_speech.data.sources.formats.delimited import read_columns
from cpc_speech.data.sources.listing import Columns, Listing
from cpc_speech.model.errors import InputError

LANGUAGE_CODE = re.compile(r"(?i:en|zh|ja|jp|ko|kr|de|fr|es|it|pt|ru|yue)([-_][A-Za-z]{2})?")
IDENTIFIER = re.compile(r"[A-Za-z0-9_-]+")
SENTENCE_MARK = re.compile(r"[?!\u0964\u3002\uff01\uff1f]")  # with the danda and the CJK forms
ROWS_TO_CHECK = 2000


class Layout(NamedTuple):
    text: str | None
    speaker: str | None


def _sample(cells: np.ndarray) -> list[str]:
    return cells[:: 1 + len(cells) // ROWS_TO_CHECK].tolist()


def holds_sentences(cells: np.ndarray) -> bool:
    """Whether most cells cannot be names. False says nothing: a transcript may look like a name."""
    sample = _sample(cells)
    sentences = [
        cell
        for cell in sample
        if SENTENCE_MARK.search(cell) or (len(cell.split()) > 2 and not cell.istitle())
    ]
    return 2 * len(sentences) > len(sample)


def _holds_languages(cells: np.ndarray) -> bool:
    return all(map(LANGUAGE_CODE.fullmatch, _sample(cells)))


def _holds_speaker_ids(cells: np.ndarray, sentences: np.ndarray) -> bool:
    """Whether the cells are identifiers that rows share, and not another spelling of the sentences."""
    counts = Counter(cells.tolist())
    if not all(map(IDENTIFIER.fullmatch, counts)) or _holds_languages(cells):
        return False
    rows_that_share = sum(count for count in counts.values() if count > 1)
    if 2 * rows_that_share <= len(cells):
        return False
    return all(map(str.isdigit, counts)) or len(counts) < len(set(sentences.tolist()))


def _recognise(columns: Columns, is_ljspeech: bool) -> Layout | None:
    """The layout, if it is a known one and the columns cannot be taken for each other."""
    names = list(columns)
    sentences = [name for name in names if holds_sentences(columns[name])]
    if len(names) == 1 and (sentences or is_ljspeech):  # Tacotron's path|text
        return Layout(names[0], None)
    if len(names) == 2:
        first, second = names
        mostly_equal = (columns[first] == columns[second]).mean() > 0.5
        if is_ljspeech and (mostly_equal or len(sentences) == 2):  # id|text|normalised text
            return Layout(second if (columns[second] != "").all() else first, None)
        if len(sentences) == 1:  # VITS's path|speaker|text, and StyleTTS's path|text|speaker
            text = sentences[0]
            speaker = first if text == second else second
            if _holds_speaker_ids(columns[speaker], columns[text]):
                return Layout(text, speaker)
    if names[:3] == ["2", "3", "4"] and _holds_languages(columns["3"]) and "2" not in sentences:
        return Layout("4", "2")  # GPT-SoVITS's path|speaker|language|text
    return None


def _layout(columns: Columns, path: Path, is_ljspeech: bool, settings: DataSettings) -> Layout:
    """Settings decide first. A column that neither they nor a known layout explain is only a label."""
    if not columns:
        return Layout(None, None)
    known = _recognise(columns, is_ljspeech)
    if settings.text_columns:
        text = first_named(settings.text_columns, columns)
        return known if known and known.text == text else Layout(text, None)
    if settings.speaker_column or settings.speaker_pattern:
        rest = [name for name in columns if name != str(settings.speaker_column)]
        if known and known.text in rest:
            return Layout(known.text, None)
        return Layout(rest[0] if len(rest) == 1 else None, None)
    if known:
        return known
    raise InputError(
        f"{path} has no header to say what column {' or '.join(columns)} holds. Set data.text_column to "
        "the number of the transcripts' column, and data.speaker_column to the speakers', if it has one"
    )


def read_headerless(
    path: Path,
    delimiter: str,
    skip: int,
    width: int,
    file_at: int,
    settings: DataSettings,
    is_ljspeech: bool = False,
) -> Listing:
    """`file_at` is the place, from 0, of the column that names the audio."""
    header = ["path" if at == file_at else str(at + 1) for at in range(width)]
    columns, place = read_columns(path, delimiter, skip, header)
    others = {name: cells for name, cells in columns.items() if name != "path" and (cells != "").any()}
    layout = _layout(others, path, is_ljspeech, settings)
    listing = interpret(columns, path, place, settings, layout.speaker or "")
    if layout.text:
        listing.labels["text"] = others[layout.text]
    return listing
