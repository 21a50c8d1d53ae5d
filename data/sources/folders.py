"""Folder trees: their audio, and the tables and transcripts that lie beside it."""

import logging
import os
from collections import Counter
from pathlib import Path

import numpy as np

from cpc_speech.configs.data import DataSettings
from cpc_speech.data.entry import is_audio, stem
from cpc_speech.data.files import find_files, read_fields
from cpc_speech.data.sources.listing import Listing, NotAManifest, as_text
from cpc_speech.data.sources.manifests import read_manifest, refuse_packed
from cpc_speech.data.sources.paths import SUBSET, speaker_depths
from cpc_speech.data.table import TEXT
from cpc_speech.model.errors import InputError

log = logging.getLogger("cpc")

# Hugging Face's and LJSpeech's tables, then Common Voice's. Where two list a file, the first counts.
METADATA = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
COMMON_VOICE = ("validated.tsv", "other.tsv", "invalidated.tsv", "train.tsv", "dev.tsv", "test.tsv")
TRANSCRIPTS = (".trans.txt", ".trans.tsv")


def _refuse_mixed_subsets(root: Path, files: list[str]) -> None:
    subsets = {}
    if (root / "clips").is_dir():  # Common Voice keeps its subsets in tables
        subsets = {table: m.lastindex for table in root.glob("*.tsv") if (m := SUBSET.search(table.stem))}
    prefix = f"{root.as_posix().rstrip('/')}/"
    for folder, speaker in speaker_depths({f.removeprefix(prefix).rpartition("/")[0] for f in files}).items():
        parts = folder.split("/")
        for depth, part in enumerate(parts):
            if depth != speaker and (match := SUBSET.search(part)):
                subsets[root.joinpath(*parts[: depth + 1])] = match.lastindex
                break
    if len(set(subsets.values())) > 1:
        choices = ", ".join(str(subset) for subset in sorted(subsets))
        raise InputError(f"{root} holds both training and test subsets. Choose from: {choices}")


def _tables(others: list[str]) -> list[Path]:
    order = METADATA + COMMON_VOICE
    found = [Path(file) for file in others if file.rpartition("/")[2] in order]
    found = [path for path in found if path.name in METADATA or (path.parent / "clips").is_dir()]
    return sorted(found, key=lambda path: order.index(path.name))


def _apply(table: Listing, path: Path, listing: Listing, rows: dict[str, int], free: np.ndarray) -> None:
    """Give the folder's files the speakers and labels that a table has for them."""
    found = np.array([rows.get(file, -1) for file in table.file.tolist()], int)
    if missing := int((found < 0).sum()):
        log.info("%s lists %s files that are not there.", path, f"{missing:,}")
    used = np.flatnonzero((found >= 0) & free[found])
    free[found[used]] = False
    given = {role: table.given[role] for role in ("speaker", "recording") if role in table.given}
    for columns, own in ((given, listing.given), (table.labels, listing.labels)):
        for name, values in columns.items():
            if name not in own:
                own[name] = np.zeros(len(rows), TEXT)
            own[name][found[used]] = values[used]
    if "speaker" in given and len(used):
        below = np.strings.startswith(listing.file, f"{path.parent.as_posix()}/")
        listing.described = below if listing.described is None else listing.described | below
        listing.speakers_from += [
            origin for origin in table.speakers_from if origin not in listing.speakers_from
        ]


def _transcripts(paths: list[str], files: list[str]) -> np.ndarray:
    """LibriSpeech's `id text`, and LibriTTS's id, text and normalised text."""
    texts = {}
    for path in paths:
        try:
            for _, fields in read_fields(Path(path), maxsplit=1):
                texts[fields[0]] = "".join(fields[1:]).rpartition("\t")[2]
        except InputError as error:
            log.warning("Passing over transcripts: %s", error)
    return as_text([texts.get(stem(file), "") for file in files])


def read_folder(root: Path, settings: DataSettings) -> Listing:
    files: list[str] = []
    others: list[str] = []
    for file in find_files(root):
        (files if is_audio(file) else others).append(file)
    if not files:
        for file in others:
            refuse_packed(file)
    _refuse_mixed_subsets(root, files)
    listing, read = Listing(as_text(files), root=root), set()

    if transcripts := [file for file in others if file.endswith(TRANSCRIPTS)]:
        listing.labels["text"] = _transcripts(transcripts, files)
        read.update(transcripts)
    tables = _tables(others) if files else []
    rows, free = {file: row for row, file in enumerate(files)} if tables else {}, np.ones(len(files), bool)
    for path in tables:
        try:
            table = read_manifest(path, None, settings)
        except NotAManifest as error:
            log.warning("Passing over a table: %s", error)
            continue
        read.add(path.as_posix())
        repeats = path.name in METADATA and len(set(table.file)) < len(table.file)
        if table.times or "channel" in table.given or repeats:  # its rows are not whole files
            if len(tables) > 1:
                raise InputError(f"{path} lists parts of files: give it, and any like it, as corpus")
            listing = table
        else:
            _apply(table, path, listing, rows, free)
    suffixes = (os.path.splitext(file)[1].lower() for file in others if file not in read)
    listing.passed_over = Counter(suffix or "no suffix" for suffix in suffixes)
    return listing
