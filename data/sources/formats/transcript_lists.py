"""One file of transcripts for a corpus: on each line, the name of an utterance and its text."""

import logging
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from cpc_speech.configs.data import DataSettings
from cpc_speech.data.entry import is_audio
from cpc_speech.data.sources.columns import find_columns, first_named, text_column
from cpc_speech.data.sources.formats.delimited import (
    DELIMITERS,
    RAW_DELIMITERS,
    column_names,
    read_rows,
    unquote,
    unquote_text,
)
from cpc_speech.data.sources.listing import as_text
from cpc_speech.data.sources.names import UtteranceNames
from cpc_speech.data.system.files import read_lines
from cpc_speech.model.errors import InputError

log = logging.getLogger("cpc")

SPACE = " "  # as a delimiter, it parts only the name from the rest of the line
LINES_TO_RECOGNISE = 50
BOM = "\ufeff"  # joining files leaves these at the start of lines


class Layout(NamedTuple):
    delimiter: str
    name_at: int  # the column, from 0, that names the utterance


class Entry(NamedTuple):
    line: int
    row: int  # of the corpus
    cells: list[str]


def read_transcript_list(path: Path, names: UtteranceNames, settings: DataSettings) -> dict[int, str]:
    """The text of each row of the corpus that the file names."""
    layout = _recognise(path, names)
    if layout is None:
        return {}
    header, entries = _read_entries(path, layout, names, settings)
    if not entries:
        return {}
    width = len(header) if header else Counter(len(entry.cells) for entry in entries).most_common(1)[0][0]
    if layout.delimiter == SPACE:
        width = 2
    for line, _, cells in entries:
        # Between commas, a short row may mean that the others have commas in their text.
        is_short = 1 < len(cells) < width and layout.delimiter not in RAW_DELIMITERS
        if is_short or any(cells[width:]):
            raise InputError(f"{path}, line {line}: {len(cells)} cells where other rows have {width}")
        cells += [""] * (width - len(cells))

    text_at = _text_at(path, header, entries, layout, settings)
    texts = as_text([entry.cells[text_at].strip() for entry in entries])
    if layout.delimiter in RAW_DELIMITERS:
        texts = unquote_text(texts)
    transcripts: dict[int, str] = {}
    for entry, text in zip(entries, texts.tolist(), strict=True):
        if transcripts.setdefault(entry.row, text) != text:
            name = names.table.id[entry.row]
            raise InputError(f"{path}, line {entry.line}: a second, different transcript for {name}")
    return transcripts


def _name(cell: str) -> str:
    return unquote(cell.lstrip(BOM).strip())


def _recognise(path: Path, names: UtteranceNames) -> Layout | None:
    """The delimiter and the column under which the most lines name utterances of the corpus."""

    def fitting(line: str) -> list[Layout]:
        cells = {
            Layout(delimiter, at): cell
            for delimiter in DELIMITERS
            if delimiter in line
            for at, cell in enumerate(line.split(delimiter))
        }
        cells[Layout(SPACE, 0)] = line.split()[0]
        found = [layout for layout, cell in cells.items() if names.rows(_name(cell))]
        # A file's name is surely a name, where a running number may equal an id by chance.
        return [layout for layout in found if is_audio(_name(cells[layout]))] or found

    by_line = filter(None, (fitting(line) for line in read_lines(path) if line.strip()))
    counts = Counter(layout for layouts in islice(by_line, LINES_TO_RECOGNISE) for layout in layouts)
    if not counts:
        return None
    spaced = Layout(SPACE, 0)
    if counts[spaced] and counts[Layout("\t", 0)]:  # a tab is a space too, and Kaldi's files mix them
        has_spaced_text = any(
            "\t" not in line and len(line.split()) > 1 and names.rows(_name(line.split()[0]))
            for line in read_lines(path)
        )
        return spaced if has_spaced_text else Layout("\t", 0)
    return max(counts, key=lambda layout: (counts[layout], layout.name_at == 0))


def _rows(path: Path, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    if delimiter == SPACE:
        return ((number, line.split(maxsplit=1)) for number, line in enumerate(read_lines(path), 1))
    return read_rows(path, delimiter)


def _read_entries(
    path: Path, layout: Layout, names: UtteranceNames, settings: DataSettings
) -> tuple[list[str] | None, list[Entry]]:
    """The header, if there is one, and the lines that name an utterance of the corpus."""
    header = None
    entries: list[Entry] = []
    others = 0
    for line, cells in _rows(path, layout.delimiter):
        name = _name(cells[layout.name_at]) if layout.name_at < len(cells) else ""
        rows = names.rows(name) if name else []
        if len(rows) > 1:
            first, second = names.table.id[rows[:2]]
            raise InputError(
                f"{path}, line {line}: {name} fits several utterances, such as {first} and {second}. "
                "Name each by its id or by its path"
            )
        if rows:
            entries.append(Entry(line, rows[0], cells))
        elif not header and not entries and line <= LINES_TO_RECOGNISE and _is_header(cells, settings):
            header = column_names([_name(cell) for cell in cells])
        elif entries and layout.delimiter in RAW_DELIMITERS and _continues(entries[-1], line, cells):
            raise InputError(
                f"{path}, line {line - 1}: a quoted text runs into the next line. Put it on one line"
            )
        elif name:
            others += 1
    if others:
        log.info("%s has %s lines for audio that is not in the corpus.", path, f"{others:,}")
    return header, entries


def _continues(entry: Entry, line: int, cells: list[str]) -> bool:
    """Whether a line is the rest of the entry above it, as when a spreadsheet's cell holds a line break."""
    is_open = entry.cells[-1].startswith('"') and entry.cells[-1].count('"') % 2 == 1
    return is_open and line == entry.line + 1 and (len(cells) == 1 or cells[0].endswith('"'))


def _is_header(cells: list[str], settings: DataSettings) -> bool:
    names = [_name(cell) for cell in cells if _name(cell)]
    wanted = [name for name in settings.text_columns if not name.isdigit()]
    return len(names) > 1 and bool(
        find_columns(names).keys() & {"file", "id", "text"} or first_named(wanted, names)
    )


def _text_at(
    path: Path, header: list[str] | None, entries: list[Entry], layout: Layout, settings: DataSettings
) -> int:
    columns = header or [str(at + 1) for at in range(len(entries[0].cells))]
    name = text_column(columns, path, settings)
    if name is not None:
        if columns.index(name) == layout.name_at:
            raise InputError(f"{path}: column {name} names the utterances. Set data.text_column to another")
        return columns.index(name)
    others = [at for at in range(len(columns)) if at != layout.name_at]
    filled = [at for at in others if any(entry.cells[at].strip() for entry in entries)]
    if not filled:
        raise InputError(f"{path} names utterances, but has no text after the names")
    if len(filled) > 1 or header:
        choices = " or ".join(columns[at] for at in filled)
        raise InputError(
            f"{path} does not say which column holds the transcripts. Set data.text_column to {choices}"
        )
    return filled[0]
