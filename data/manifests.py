"""Files that list utterances: telling their kinds apart, and finding the audio that they name."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, takewhile
from pathlib import Path

from cpc_speech.data.delimited import (
    DELIMITERS,
    NAMES_AUDIO,
    entry_from,
    find_columns,
    pipe_columns,
    read_table,
    split_row,
)
from cpc_speech.data.entry import Entry, is_audio, stem
from cpc_speech.data.files import read_fields, read_lines
from cpc_speech.data.folders import find_audio
from cpc_speech.model.errors import InputError

LINES_TO_RECOGNISE = 30
FILES_TO_LOCATE = 100
ROOT_PLACEHOLDER = re.compile(r"^(\$\w+|\$?\{\w+\})/")  # SpeechBrain's {data_root}


def read_manifest(path: Path, audio_root: Path | None) -> Iterator[Entry]:
    top = enumerate(islice(read_lines(path), LINES_TO_RECOGNISE))
    head = [(number, line.strip("\r\n")) for number, line in top if line.strip(f"{DELIMITERS} \n")]
    if not head:
        raise InputError(f"{path} is empty")
    if head[0][1].lstrip().startswith("{"):
        return locate(_read_json_lines(path), path, audio_root)

    # Above the first row stand titles and perhaps a header, which that row must fit.
    above = list(takewhile(lambda row: not NAMES_AUDIO.search(row[1]), head))
    first_row = head[len(above)][1] if len(above) < len(head) else None
    for number, line in reversed(above):
        for delimiter in sorted(filter(line.count, DELIMITERS), key=line.count, reverse=True):
            columns = find_columns(cells := split_row(line, delimiter))
            if "file" in columns and (not first_row or _splits_at(first_row, delimiter)):
                return locate(read_table(path, delimiter, number + 1, columns, len(cells)), path, audio_root)
    for number, line in head:
        if "|" in line and (piped := pipe_columns(cells := split_row(line, "|"))):
            return locate(read_table(path, "|", number, piped, len(cells)), path, audio_root)
        cells = split_row(line, "\t")
        if len(cells) == 2 and is_audio(cells[0]) and cells[1].isdigit() and number > head[0][0]:
            fairseq_root = Path(head[0][1].strip())
            return locate(read_table(path, "\t", number, {"file": 0}, 2), path, audio_root, fairseq_root)
        if len(cells) == 1 and is_audio(cells[0]):
            return locate(read_table(path, "\t", number, {"file": 0}, 1), path, audio_root)
    if not re.search(r"[\t|;, ]", head[-1][1].strip()):
        return _find_ids(path, audio_root or path.parent)
    raise InputError(
        f"{path} has no column of audio paths: give it a header row with `path` and, if known, `speaker`"
    )


def _splits_at(row: str, delimiter: str) -> bool:
    return delimiter in row and any(is_audio(cell.strip('"')) for cell in split_row(row, delimiter))


def _read_json_lines(path: Path) -> Iterator[Entry]:
    columns: dict[tuple[str, ...], dict[str, int]] = {}
    for place, (line,) in read_fields(path, maxsplit=0):
        try:
            row = json.loads(line, parse_int=str, parse_float=str)
            names, values = tuple(row), list(row.values())
        except (ValueError, TypeError, AttributeError):
            raise InputError(f"{place}: expected one JSON object per line") from None
        if names not in columns:
            columns[names] = find_columns(names)
        yield entry_from(
            {r: str(values[at]) for r, at in columns[names].items() if values[at] is not None}, place
        )


def read_ids(path: Path) -> list[str]:
    """The ids in a list of ids or paths, one per line. A heading is passed over."""
    lines = [line.strip('"') for _, (line,) in read_fields(path, maxsplit=0)]
    names = [stem(line.replace("\\", "/")) if is_audio(line) else line for line in lines]
    return names[1:] if names and find_columns(names[:1]) else names


def _find_ids(path: Path, root: Path) -> Iterator[Entry]:
    names = read_ids(path)
    wanted = set(names)
    files: dict[str, str] = {}
    for file in find_audio(root):
        if (name := stem(file)) in wanted and files.setdefault(name, file) != file:
            raise InputError(f"{path}: id {name} is both {files[name]} and {file}. List paths instead")
    if not files:
        raise InputError(f"{path}: none of its ids is an audio file under {root}. Set audio_root")
    if names[0] not in files and " " in names[0]:
        del names[0]  # a title
    # An id without a file is reported by the scan, like any missing file.
    return (Entry(files.get(name, f"{root.as_posix()}/{name}")) for name in names)


def locate(
    entries: Iterable[Entry], manifest: Path, audio_root: Path | None, stated_root: Path | None = None
) -> Iterator[Entry]:
    """Make relative paths absolute, against the first folder that holds the manifest's files."""

    def tidy(file: str) -> str:
        file = file.replace("\\", "/")
        return ROOT_PLACEHOLDER.sub("", file) if file[0] in "${" else file

    entries = iter(entries)
    first = list(islice(entries, FILES_TO_LOCATE))
    bases = [audio_root] if audio_root else [*manifest.parents, Path.cwd()]
    if stated_root and not audio_root:
        bases = [base / stated_root for base in bases] + bases
    bases = [folder for base in bases for folder in (base, base / "clips")]
    relative = [file for entry in first if not os.path.isabs(file := tidy(entry.file))]
    held = [sum(os.path.isfile(base / file) for file in relative) for base in bases]
    if relative and not any(held):
        where = f"under {audio_root}" if audio_root else "beside it, above it or in the working directory"
        raise InputError(f"{manifest}: its files, such as {relative[0]}, are not {where}. Set audio_root")
    prefix = bases[held.index(max(held))].as_posix().rstrip("/") + "/"
    for entry in chain(first, entries):
        file = tidy(entry.file) or "."
        if file[0] != "/" and file[1:3] != ":/":  # os.path.isabs, which is slow a million times over
            file = prefix + file
        yield Entry._make((Path(os.path.abspath(file)).as_posix() if "./" in file else file, *entry[1:]))
