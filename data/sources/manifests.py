"""Files that list utterances: telling their kinds apart by their first lines."""

import os
import re
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

from cpc_speech.configs.data import DataSettings
from cpc_speech.data.entry import is_audio, stem
from cpc_speech.data.sources.columns import find_columns, interpret
from cpc_speech.data.sources.formats.delimited import (
    DELIMITERS,
    NAMES_AUDIO,
    RAW_DELIMITERS,
    read_columns,
    read_rows,
    split_row,
)
from cpc_speech.data.sources.formats.headerless import read_headerless
from cpc_speech.data.sources.formats.json_files import read_json
from cpc_speech.data.sources.listing import Listing, NotAManifest, as_text
from cpc_speech.data.sources.locating import locate_by_id, locate_by_path
from cpc_speech.data.system.files import read_fields, read_lines
from cpc_speech.model.errors import InputError

LINES_TO_RECOGNISE = 30
JSON_START = re.compile(r"\s*(\{\s*([\"'}]|$)|\[\s*([{\]]|$))")
PACKED = {
    (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".zip", ".7z", ".rar"): (
        "is an archive: unpack it, and give the folder as corpus"
    ),
    (".parquet", ".arrow"): (
        "is not read: write its audio out as files, and list them in a CSV with `path` and `speaker`"
    ),
    (".xlsx", ".xls", ".ods"): "is a spreadsheet: save it as CSV",
}


class Line(NamedTuple):
    above: int  # how many lines of the file come before it
    text: str


def refuse_packed(file: str) -> None:
    for suffixes, advice in PACKED.items():
        if file.lower().endswith(suffixes):
            raise InputError(f"{file} {advice}")


def read_manifest(path: Path, audio_root: Path | None, settings: DataSettings) -> Listing:
    refuse_packed(str(path))
    top = enumerate(islice(read_lines(path), LINES_TO_RECOGNISE))
    head = [Line(above, text.strip("\r\n")) for above, text in top if text.strip(f"{DELIMITERS} \n")]
    if not head:
        raise NotAManifest(f"{path} is empty")
    if JSON_START.match(head[0].text):
        return locate_by_path(read_json(path, settings), path, audio_root)
    for read in (_read_by_header, _read_paths, _read_id_list, _read_id_table):
        listing = read(path, head, audio_root, settings)
        if listing is not None:
            return listing
    raise NotAManifest(
        f"{path} has no column of audio paths: give it a header row with `path` and, if known, `speaker`. "
        "If its lines are an id and a transcript, give it as data.transcripts, and the audio as corpus"
    )


def read_ids(path: Path) -> list[str]:
    """The ids in a list of ids or paths, one per line. A heading is passed over."""
    lines = [line.strip('"') for _, (line,) in read_fields(path, maxsplit=0)]
    names = [stem(line.replace("\\", "/")) if is_audio(line) else line for line in lines]
    has_heading = find_columns(names[:1]).keys() & {"file", "id", "speaker", "recording"}
    return names[1:] if has_heading else names


def _audio_cells(line: str, delimiter: str) -> list[int]:
    """The places of the cells that name an audio file, if the delimiter splits the line."""
    cells = split_row(line, delimiter)
    return [at for at, cell in enumerate(cells) if is_audio(cell.strip('"'))] if len(cells) > 1 else []


def _read_by_header(
    path: Path, head: list[Line], audio_root: Path | None, settings: DataSettings
) -> Listing | None:
    """Above the first row stand titles and perhaps a header, which that row must fit."""
    above = list(takewhile(lambda line: not NAMES_AUDIO.search(line.text), head))
    first_row = head[len(above)].text if len(above) < len(head) else ""
    for line in reversed(above):
        for delimiter, header in _splits(line):
            if "file" in find_columns(header) and (not first_row or _audio_cells(first_row, delimiter)):
                columns, place = read_columns(path, delimiter, line.above + 1, header)
                return locate_by_path(interpret(columns, path, place, settings), path, audio_root)
    # Without a column of paths, the ids name the files, as in VoxPopuli.
    for line in above:
        for delimiter, header in _splits(line):
            roles = find_columns(header)
            if "id" not in roles or "file" in roles:
                continue
            if _audio_cells(first_row, delimiter) in ([], [header.index(roles["id"])]):
                columns, place = read_columns(path, delimiter, line.above + 1, header)
                columns["path"] = columns.pop(roles["id"])
                return locate_by_id(interpret(columns, path, place, settings), path, audio_root)
    return None


def _splits(line: Line) -> list[tuple[str, list[str]]]:
    """Each delimiter of the line and the cells that it gives, the commonest first."""
    delimiters = sorted(filter(line.text.count, DELIMITERS), key=line.text.count, reverse=True)
    return [(delimiter, split_row(line.text, delimiter)) for delimiter in delimiters]


def _read_paths(
    path: Path, head: list[Line], audio_root: Path | None, settings: DataSettings
) -> Listing | None:
    """Rows without a header, each of which names its audio file."""
    for at, line in enumerate(head):
        cells = split_row(line.text, "\t")
        if len(cells) == 2 and is_audio(cells[0]) and cells[1].isdigit() and at > 0:
            # fairseq: the audio's root, then a path and its samples on each line
            columns, place = read_columns(path, "\t", line.above, ["path", "samples"])
            stated_root = Path(head[0].text.strip())
            return locate_by_path(interpret(columns, path, place, settings), path, audio_root, stated_root)
        if len(cells) == 1 and is_audio(cells[0]) and "|" not in line.text:
            columns, _ = read_columns(path, "\t", line.above, ["path"])
            return locate_by_path(Listing(columns["path"]), path, audio_root)

        for delimiter in DELIMITERS:
            audio_at = _audio_cells(line.text, delimiter)
            if not audio_at:
                continue
            width = _width(path, delimiter, line)
            if at > 0 and sum(map(bool, split_row(head[at - 1].text, delimiter))) == width:
                return None  # it has a header after all, but one with no known name for the audio
            listing = read_headerless(path, delimiter, line.above, width, audio_at[0], settings)
            return locate_by_path(listing, path, audio_root)

        cells = split_row(line.text, "|")
        if len(cells) > 1 and os.path.isfile((audio_root or path.parent) / "wavs" / f"{cells[0]}.wav"):
            listing = read_headerless(path, "|", line.above, len(cells), 0, settings, is_ljspeech=True)
            listing.file = "wavs/" + listing.file + ".wav"
            return locate_by_path(listing, path, audio_root)
    return None


def _width(path: Path, delimiter: str, line: Line) -> int:
    _, cells = next(read_rows(path, delimiter, line.above))
    return len(cells)


def _read_id_list(
    path: Path, head: list[Line], audio_root: Path | None, settings: DataSettings
) -> Listing | None:
    """One id on each line."""
    if re.search(rf"[{DELIMITERS} ]", head[-1].text.strip()):
        return None
    ids = read_ids(path)
    listing = locate_by_id(Listing(as_text(ids)), path, audio_root)
    if " " in ids[0] and not os.path.isfile(listing.file[0]):  # a title
        listing.file = listing.file[1:]
    return listing


def _read_id_table(
    path: Path, head: list[Line], audio_root: Path | None, settings: DataSettings
) -> Listing | None:
    """Rows without a header that start with an id, as OpenSLR's do."""
    if any(NAMES_AUDIO.search(line.text) for line in head[:2]):
        return None
    for delimiter in RAW_DELIMITERS:
        rows = [line for line in head if sum(map(bool, split_row(line.text, delimiter))) > 1]
        if rows:
            if not settings.text_columns and not settings.speaker_column:
                raise NotAManifest(
                    f"{path} has no header row with `path` or `id`. If its rows start with the names of "
                    "audio files, set data.text_column to the number of the transcripts' column; "
                    "or give it as data.transcripts, and the audio as corpus"
                )
            width = _width(path, delimiter, rows[0])
            listing = read_headerless(path, delimiter, rows[0].above, width, 0, settings)
            return locate_by_id(listing, path, audio_root)
    return None
