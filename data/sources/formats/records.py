"""Alignments, ABX items and trials: a record on each line, in a standard order or in that of a header."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from cpc_speech.data.entry import plain_name
from cpc_speech.data.sources.formats.delimited import split_row
from cpc_speech.data.system.files import read_lines
from cpc_speech.model.errors import InputError

DELIMITERS = "\t;,"
COMMENT = ("#", ";;")
LINES_TO_RECOGNISE = 10
Aliases = Mapping[str, str]  # for each role, the names that its column may have, best first


class Header(NamedTuple):
    names: list[str]
    position: dict[str, int]  # of each role that it has

    def require(self, path: Path, *roles: str) -> None:
        for role in roles:
            if role not in self.position:
                raise InputError(f"{path} has no column `{role}`. Its header has: {', '.join(self.names)}")

    def by_role(self, fields: list[str], place: str) -> dict[str, str]:
        if len(fields) <= max(self.position.values()) or len(fields) > len(self.names):
            raise InputError(f"{place}: {len(fields)} fields where the header has {len(self.names)}")
        return {role: fields[at] for role, at in self.position.items()}


def read_records(
    path: Path, aliases: Aliases, names_audio: Callable[[str], object] = lambda _: False
) -> tuple[Header | None, Iterator[tuple[str, list[str]]]]:
    """The header, if there is one, then the place and the fields of each line that is not a comment.

    A line with a field that `names_audio` is no header, even if the utterances are called `utt1` and `utt2`.
    """
    lines = ((number, line.strip()) for number, line in enumerate(read_lines(path), 1))
    lines = ((number, line) for number, line in lines if line.strip(f"{DELIMITERS} "))
    head = list(islice(lines, LINES_TO_RECOGNISE))
    header = delimiter = None
    for at, (_, line) in enumerate(head):
        line = line.lstrip("#; ")
        candidate = next((each for each in DELIMITERS if each in line), None)
        fields = _split(line, candidate)
        if any(map(names_audio, fields)):
            break
        header = _as_header(fields, aliases)
        if header:
            delimiter = candidate
            head = head[at + 1 :]
            break
    records = (
        (f"{path}, line {number}", _split(line, delimiter))
        for number, line in chain(head, lines)
        if not line.startswith(COMMENT)
    )
    return header, records


def _split(line: str, delimiter: str | None) -> list[str]:
    fields = split_row(line, delimiter) if delimiter and delimiter in line else line.split()
    if len(fields) == 1:  # a CSV without a header
        fields = split_row(line, ";" if ";" in line else ",")
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _as_header(names: list[str], aliases: Aliases) -> Header | None:
    plain = [plain_name(name) for name in names]
    position = {}
    for role, known in aliases.items():
        found = [plain.index(alias) for alias in known.split() if alias in plain]
        if found:
            position[role] = found[0]
    # One known word may be a label, and two may stand in a long comment.
    is_header = len(position) > 2 or (len(position) == 2 and len(names) <= 4)
    return Header(names, position) if is_header else None
