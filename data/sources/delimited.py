"""Comma, semicolon, tab and pipe separated tables of utterances."""

import csv
import re
from array import array
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from cpc_speech.configs.data import DataSettings
from cpc_speech.data.entry import AUDIO_SUFFIXES
from cpc_speech.data.files import read_lines
from cpc_speech.data.sources.columns import TIME, Place, find_columns, interpret, plain
from cpc_speech.data.sources.listing import Columns, Listing, columns_of_rows
from cpc_speech.model.errors import InputError

DELIMITERS = "\t|;,"
NAMES_AUDIO = re.compile(rf"\w({'|'.join(map(re.escape, AUDIO_SUFFIXES))})\b", re.IGNORECASE)
LANGUAGE = re.compile(r"(?i:en|zh|ja|jp|ko|kr|de|fr|es|it|pt|ru|yue)([-_][A-Za-z]{2})?")
ROWS_TO_JUDGE = 2000


def split_row(line: str, delimiter: str) -> list[str]:
    """Split one line. Between tabs or pipes a quote is ordinary text unless it wraps a cell."""
    cells = [cell.strip() for cell in line.split(delimiter)]
    if '"' not in line:
        return cells
    return [c[1:-1].replace('""', '"') if len(c) > 1 and c[0] == c[-1] == '"' else c for c in cells]


def _rows(path: Path, delimiter: str, skip: int) -> Iterator[tuple[int, list[str]]]:
    lines = islice(read_lines(path), skip, None)
    if delimiter in "\t|":
        yield from ((number, split_row(line, delimiter)) for number, line in enumerate(lines, skip + 1))
        return
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = skip + 1
    try:
        for cells in reader:
            if skip + reader.line_num > number and any(NAMES_AUDIO.search(c) for c in cells if "\n" in c):
                raise csv.Error("the quoted text runs into the rows below")
            yield number, cells
            number = skip + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {number}: unbalanced quote ({error})") from None


def read_columns(path: Path, delimiter: str, skip: int, header: list[str]) -> tuple[Columns, Place]:
    """Read the rows after the first `skip` lines."""
    names = [n if n and n not in header[:at] else f"column {at + 1}" for at, n in enumerate(header)]
    roles, width, numbers = find_columns(names), len(names), array("q")
    vital = [n for n in names if (n in roles.values() and n != roles.get("text")) or TIME.fullmatch(plain(n))]
    needed, file = max(map(names.index, vital)) + 1, names.index(roles["file"])

    def rows() -> Iterator[list[str]]:
        for number, cells in _rows(path, delimiter, skip):
            if len(cells) != width or not cells[file].strip():
                if not "".join(cells).strip():
                    continue
                if len(cells) < needed or any(cells[width:]):
                    raise InputError(
                        f"{path}, line {number}: {len(cells)} cells where the first row has {width}"
                    )
                cells = (cells + [""] * width)[:width]
                if not any(cells[names.index(name)].strip() for name in vital):
                    continue  # a note or a total
            numbers.append(number)
            yield cells

    columns = zip(names, header, columns_of_rows(rows(), width), strict=True)
    kept = {name: values for name, given, values in columns if given or (values != "").any()}
    return kept, lambda row: f"{path}, line {numbers[row]}"


def read_table(path: Path, delimiter: str, skip: int, header: list[str], settings: DataSettings) -> Listing:
    columns, place = read_columns(path, delimiter, skip, header)
    return interpret(columns, path, place, settings)


def _sample(texts: np.ndarray) -> list[str]:
    return texts[:: 1 + len(texts) // ROWS_TO_JUDGE].tolist()


def _is_prose(texts: np.ndarray) -> bool:
    sample = _sample(texts)
    prose = [t.count(" ") > 2 or re.search(r"[?!\u3002\uff01\uff1f]|\w\w\.\W?$", t) for t in sample]
    return 2 * sum(map(bool, prose)) > len(sample)


def _pipe_speakers(columns: Columns, path: Path) -> str | None:
    """The column that holds names: not sentences, languages or a value of its own for each row."""
    samples = {name: _sample(texts) for name, texts in columns.items() if not _is_prose(texts)}
    names = [
        name for name, texts in samples.items() if any(texts) and not all(map(LANGUAGE.fullmatch, texts))
    ]
    if len(samples) == len(columns):  # with no sentences elsewhere, a few words may be the text
        names = [name for name in names if all(" " not in text or text.istitle() for text in samples[name])]
    if len(names) == 2 and (columns[names[0]] == columns[names[1]]).mean() > 0.5:
        return None  # a text and its normalised form
    repeating = [name for name in names if len(set(columns[name])) < len(columns[name])]
    names = repeating or (names if len(columns) > 1 else [])
    for likelier in (str.isdigit, lambda text: " " not in text):
        names = [name for name in names if all(map(likelier, samples[name]))] or names
    if len(names) > 1:
        raise InputError(
            f"{path} has no header, and column {names[0]} or {names[1]} could hold the speakers. "
            "data.speaker_column decides, by number"
        )
    return names[0] if names else None


def read_pipes(path: Path, skip: int, width: int, file: int, settings: DataSettings) -> Listing:
    """Path, text and speaker in any order, with no header. Columns are named by number."""
    header = ["path" if at == file else str(at + 1) for at in range(width)]
    columns, place = read_columns(path, "|", skip, header)
    others = {name: texts for name, texts in columns.items() if name != "path"}
    decided = settings.speaker_column or settings.speaker_pattern
    speaker = _pipe_speakers(others, path) if not decided else None
    listing = interpret(columns, path, place, settings, speaker or "")
    if rest := [name for name in others if name not in (speaker, str(settings.speaker_column))]:
        listing.labels["text"] = others[max(rest, key=lambda name: _is_prose(others[name]))]
    return listing
