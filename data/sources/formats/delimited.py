"""Comma, semicolon, tab and pipe separated tables: from lines to columns."""

import csv
import re
from array import array
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from cpc_speech.data.entry import AUDIO_SUFFIXES
from cpc_speech.data.sources.columns import find_columns
from cpc_speech.data.sources.listing import Columns, Place, columns_of_rows
from cpc_speech.data.sources.times import is_time_name
from cpc_speech.data.system.files import read_lines
from cpc_speech.model.errors import InputError

DELIMITERS = "\t|;,"
# Speech corpora write these without CSV's quoting, so a quotation mark may be part of the text.
RAW_DELIMITERS = "\t|"
NAMES_AUDIO = re.compile(rf"\w({'|'.join(map(re.escape, AUDIO_SUFFIXES))})\b", re.IGNORECASE)
QUOTED = re.compile(r'"(?:[^"]|"")*"')  # a cell as CSV quotes it


def unquote(cell: str) -> str:
    return cell[1:-1].replace('""', '"').strip() if QUOTED.fullmatch(cell) else cell


def split_row(line: str, delimiter: str) -> list[str]:
    """The cells of a header, or of a row whose kind is being recognised."""
    return [unquote(cell.strip()) for cell in line.split(delimiter)]


def unquote_text(cells: np.ndarray) -> np.ndarray:
    """Remove the quotes that a program put around a column's cells, and keep those of a quotation."""
    candidates = np.flatnonzero(np.strings.startswith(cells, '"')).tolist()
    quoted = [row for row in candidates if QUOTED.fullmatch(cells[row])]
    if not quoted:
        return cells
    quotes_every_cell = len(quoted) == (cells != "").sum()
    # A spreadsheet quotes exactly those cells that hold a comma or a quotation mark.
    needs_quotes = np.flatnonzero([("," in text or '"' in text) for text in map(unquote, cells.tolist())])
    filled = [row for row in quoted if cells[row] != '""']
    is_from_spreadsheet = needs_quotes.tolist() == filled
    cells = cells.copy()
    for row in quoted:
        if quotes_every_cell or is_from_spreadsheet or '""' in cells[row]:
            cells[row] = unquote(cells[row])
    return cells


def read_rows(path: Path, delimiter: str, skip: int = 0) -> Iterator[tuple[int, list[str]]]:
    """The line number and cells of each row. Between raw delimiters, the cells keep their quotes."""
    lines = islice(read_lines(path), skip, None)
    if delimiter in RAW_DELIMITERS:
        for number, line in enumerate(lines, skip + 1):
            yield number, [cell.strip() for cell in line.split(delimiter)]
        return
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = skip + 1
    try:
        for cells in reader:
            spans_lines = skip + reader.line_num > number
            if spans_lines and any(NAMES_AUDIO.search(cell) for cell in cells if "\n" in cell):
                raise csv.Error("the quoted text runs into the rows below")
            yield number, cells
            number = skip + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {number}: unbalanced quote ({error})") from None


def column_names(header: list[str]) -> list[str]:
    """A column with no name, or with that of an earlier one, is named by its number."""
    return [
        name if name and name not in header[:at] else f"column {at + 1}" for at, name in enumerate(header)
    ]


def read_columns(path: Path, delimiter: str, skip: int, header: list[str]) -> tuple[Columns, Place]:
    """Read the rows after the first `skip` lines."""
    names = column_names(header)
    roles = find_columns(names)
    width = len(names)
    key_at = names.index(roles.get("file") or roles["id"])
    # A row may lack its last labels, but no cell that says which audio or speaker it is.
    required_names = {name for role, name in roles.items() if role not in ("text", "tier")}
    required = [at for at, name in enumerate(names) if name in required_names or is_time_name(name)]
    line_numbers = array("q")

    def rows() -> Iterator[list[str]]:
        for number, cells in read_rows(path, delimiter, skip):
            if len(cells) != width or not cells[key_at].strip('" '):
                if not "".join(cells).strip('" '):
                    continue
                if len(cells) <= required[-1] or any(cells[width:]):
                    raise InputError(
                        f"{path}, line {number}: {len(cells)} cells where the first row has {width}"
                    )
                cells = (cells + [""] * width)[:width]
                if not any(cells[at].strip('" ') for at in required):
                    continue  # a note or a total
            line_numbers.append(number)
            yield cells

    columns = {}
    for at, values in enumerate(columns_of_rows(rows(), width)):
        if delimiter in RAW_DELIMITERS and at in required:
            for row in np.flatnonzero(np.strings.startswith(values, '"')):
                values[row] = unquote(values[row])
        elif delimiter in RAW_DELIMITERS:
            values = unquote_text(values)
        if header[at] or (values != "").any():
            columns[names[at]] = values
    return columns, lambda row: f"{path}, line {line_numbers[row]}"
