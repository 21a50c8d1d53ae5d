"""Files that list utterances: telling their kinds apart, and finding the audio that they name."""

import os
import re
from itertools import islice, takewhile
from pathlib import Path

import numpy as np

from cpc_speech.configs.data import DataSettings
from cpc_speech.data.entry import format_rank, is_audio, stem
from cpc_speech.data.files import find_files, read_fields, read_lines
from cpc_speech.data.sources.columns import find_columns
from cpc_speech.data.sources.delimited import DELIMITERS, NAMES_AUDIO, read_pipes, read_table, split_row
from cpc_speech.data.sources.json_files import read_json
from cpc_speech.data.sources.listing import Listing, NotAManifest, as_text
from cpc_speech.model.errors import InputError

LINES_TO_RECOGNISE = 30
FILES_TO_LOCATE = 100
ROOT_PLACEHOLDER = re.compile(r"^(\$\w+|\$?\{\w+\})/")  # SpeechBrain's {data_root}
PACKED = {
    (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".zip", ".7z", ".rar"): (
        "is an archive: unpack it, and give the folder as corpus"
    ),
    (".parquet", ".arrow"): (
        "is not read: write its audio out as files, and list them in a CSV with `path` and `speaker`"
    ),
    (".xlsx", ".xls", ".ods"): "is a spreadsheet: save it as CSV",
}


def refuse_packed(file: str) -> None:
    for suffixes, advice in PACKED.items():
        if file.lower().endswith(suffixes):
            raise InputError(f"{file} {advice}")


def read_manifest(path: Path, audio_root: Path | None, settings: DataSettings) -> Listing:
    refuse_packed(str(path))
    top = enumerate(islice(read_lines(path), LINES_TO_RECOGNISE))
    head = [(number, line.strip("\r\n")) for number, line in top if line.strip(f"{DELIMITERS} \n")]
    if not head:
        raise NotAManifest(f"{path} is empty")
    if re.match(r"\s*(\{\s*([\"'}]|$)|\[\s*([{\]]|$))", head[0][1]):
        return locate(read_json(path, settings), path, audio_root)

    # Above the first row stand titles and perhaps a header, which that row must fit.
    above = list(takewhile(lambda row: not NAMES_AUDIO.search(row[1]), head))
    first_row = head[len(above)][1] if len(above) < len(head) else None
    for number, line in reversed(above):
        for delimiter in sorted(filter(line.count, DELIMITERS), key=line.count, reverse=True):
            cells = split_row(line, delimiter)
            if "file" in find_columns(cells) and (not first_row or _splits_at(first_row, delimiter)):
                return locate(read_table(path, delimiter, number + 1, cells, settings), path, audio_root)
    for number, line in head:
        cells = split_row(line, "|")
        if len(cells) > 1 and (paths := [at for at, cell in enumerate(cells) if is_audio(cell)]):
            return locate(read_pipes(path, number, len(cells), paths[0], settings), path, audio_root)
        if len(cells) > 1 and os.path.isfile((audio_root or path.parent) / "wavs" / f"{cells[0]}.wav"):
            return _read_ljspeech(path, number, len(cells), audio_root, settings)
        cells = split_row(line, "\t")
        if len(cells) == 2 and is_audio(cells[0]) and cells[1].isdigit() and number > head[0][0]:
            listing = read_table(path, "\t", number, ["path", "samples"], settings)
            return locate(listing, path, audio_root, Path(head[0][1].strip()))  # fairseq
        if len(cells) == 1 and is_audio(cells[0]):
            return locate(read_table(path, "\t", number, ["path"], settings), path, audio_root)
    if not re.search(r"[\t|;, ]", head[-1][1].strip()):
        listing = _find_ids(path, audio_root or path.parent)
        listing.root = audio_root
        return listing
    raise NotAManifest(
        f"{path} has no column of audio paths: give it a header row with `path` and, if known, `speaker`"
    )


def _splits_at(row: str, delimiter: str) -> bool:
    return delimiter in row and any(is_audio(cell.strip('"')) for cell in split_row(row, delimiter))


def _read_ljspeech(
    path: Path, skip: int, width: int, audio_root: Path | None, settings: DataSettings
) -> Listing:
    """`id|text|normalised text`, beside `wavs/`. Corpora made after it put a speaker in either place."""
    listing = read_pipes(path, skip, width, 0, settings)
    if width == 3 and "speaker" not in listing.given and (listing.labels["3"] != "").all():
        listing.labels["text"] = listing.labels["3"]
    listing.file = "wavs/" + listing.file + ".wav"
    return locate(listing, path, audio_root)


def read_ids(path: Path) -> list[str]:
    """The ids in a list of ids or paths, one per line. A heading is passed over."""
    lines = [line.strip('"') for _, (line,) in read_fields(path, maxsplit=0)]
    names = [stem(line.replace("\\", "/")) if is_audio(line) else line for line in lines]
    return names[1:] if names and find_columns(names[:1]).keys() - {"text", "channel"} else names


def _find_ids(path: Path, root: Path) -> Listing:
    names = read_ids(path)
    wanted = set(names)
    files: dict[str, str] = {}
    for file in filter(is_audio, find_files(root)):
        if (name := stem(file)) in wanted and (other := files.setdefault(name, file)) != file:
            if os.path.dirname(other) != os.path.dirname(file):
                raise InputError(f"{path}: id {name} is both {other} and {file}. List paths instead")
            files[name] = min(other, file, key=format_rank)
    if not files:
        raise NotAManifest(f"{path}: none of its ids is an audio file under {root}. Set audio_root")
    if names[0] not in files and " " in names[0]:
        del names[0]  # a title
    # An id without a file is reported by the scan, like any missing file.
    return Listing(as_text([files.get(name, f"{root.as_posix()}/{name}") for name in names]))


def locate(
    listing: Listing, manifest: Path, audio_root: Path | None, stated_root: Path | None = None
) -> Listing:
    """Make relative paths absolute, against the first folder that holds the manifest's files."""
    files = np.strings.replace(listing.file, "\\", "/")
    for row in np.flatnonzero(np.strings.startswith(files, "$") | np.strings.startswith(files, "{")):
        files[row] = ROOT_PLACEHOLDER.sub("", files[row])
    relative = ~np.strings.startswith(files, "/") & (np.strings.find(files, ":/", 1, 3) < 0)

    bases = [audio_root] if audio_root else [*manifest.parents, Path.cwd()]
    if stated_root and not audio_root:
        bases = [base / stated_root for base in bases] + bases
    bases = [folder for base in bases for folder in (base, base / "clips")]
    rows = np.flatnonzero(relative)
    tried = files[rows[:: 1 + len(rows) // FILES_TO_LOCATE]].tolist()
    held = [sum(os.path.isfile(base / file) for file in tried) if base.is_dir() else 0 for base in bases]
    if tried and not any(held):
        where = f"under {audio_root}" if audio_root else "beside it, above it or in the working directory"
        raise NotAManifest(f"{manifest}: its files, such as {tried[0]}, are not {where}. Set audio_root")
    prefix = bases[held.index(max(held))].as_posix().rstrip("/") + "/"
    files = prefix + files if relative.all() else np.where(relative, prefix + files, files)
    for row in np.flatnonzero(np.strings.find(files, "./") >= 0):
        files[row] = Path(os.path.abspath(files[row])).as_posix()
    listing.file, listing.root = files, audio_root
    return listing
