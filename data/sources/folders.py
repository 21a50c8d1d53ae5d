"""Folder trees: their audio, and the tables and transcripts that lie beside it."""

import logging
import os
from collections import Counter
from pathlib import Path

import numpy as np

from cpc_speech.configs.data import DataSettings
from cpc_speech.data.entry import is_audio, stem
from cpc_speech.data.sources.listing import Listing, NotAManifest, as_text
from cpc_speech.data.sources.manifests import read_manifest, refuse_packed
from cpc_speech.data.sources.paths import speaker_depths, subset_kind
from cpc_speech.data.system.files import find_files, read_fields
from cpc_speech.data.table import TEXT
from cpc_speech.model.errors import InputError

log = logging.getLogger("cpc")

# Hugging Face's and LJSpeech's tables, then Common Voice's. Where two list a file, the first counts.
METADATA = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
COMMON_VOICE = ("validated.tsv", "other.tsv", "invalidated.tsv", "train.tsv", "dev.tsv", "test.tsv")
TRANSCRIPTS = (".trans.txt", ".trans.tsv")


def read_folder(root: Path, settings: DataSettings) -> Listing:
    audio: list[str] = []
    others: list[str] = []
    for file in find_files(root):
        if is_audio(file):
            audio.append(file)
        else:
            others.append(file)
    if not audio:
        for file in others:
            refuse_packed(file)
    _refuse_mixed_subsets(root, audio)

    listing = Listing(as_text(audio), root=root)
    transcript_files = [file for file in others if file.endswith(TRANSCRIPTS)]
    if transcript_files:
        listing.labels["text"] = _read_transcripts(transcript_files, audio)
    used = set(transcript_files)
    given = tuple(source.lower() for source in settings.transcript_sources)
    used.update(file for file in others if file.lower().endswith(given))

    paths = _find_tables(others) if audio else []
    row_of_file = {file: row for row, file in enumerate(audio)} if paths else {}
    is_unlabelled = np.ones(len(audio), bool)
    for path in paths:
        try:
            table = read_manifest(path, None, settings)
        except NotAManifest as error:
            log.warning("Passing over a table: %s", error)
            continue
        used.add(path.as_posix())
        if _lists_whole_files(table, path):
            _copy_labels(table, path, listing, row_of_file, is_unlabelled)
        elif len(paths) == 1:
            listing = table
        else:
            raise InputError(f"{path} lists parts of files: give it, and any like it, as corpus")
    suffixes = (os.path.splitext(file)[1].lower() for file in others if file not in used)
    listing.passed_over = Counter(suffix or "no suffix" for suffix in suffixes)
    return listing


def _refuse_mixed_subsets(root: Path, files: list[str]) -> None:
    kinds: dict[Path, str | None] = {}
    if (root / "clips").is_dir():  # Common Voice keeps its subsets in tables
        kinds = {table: subset_kind(table.stem) for table in root.glob("*.tsv") if subset_kind(table.stem)}
    prefix = f"{root.as_posix().rstrip('/')}/"
    folders = {file.removeprefix(prefix).rpartition("/")[0] for file in files}
    for folder, speaker_depth in speaker_depths(folders).items():
        parts = folder.split("/")
        for depth, part in enumerate(parts):
            if depth != speaker_depth and subset_kind(part):
                kinds[root.joinpath(*parts[: depth + 1])] = subset_kind(part)
                break
    if len(set(kinds.values())) > 1:
        choices = ", ".join(str(subset) for subset in sorted(kinds))
        raise InputError(f"{root} holds both training and test subsets. Choose from: {choices}")


def _read_transcripts(paths: list[str], audio: list[str]) -> np.ndarray:
    """LibriSpeech's `id text`, and LibriTTS's id, text and normalised text."""
    texts = {}
    for path in paths:
        try:
            for _, fields in read_fields(Path(path), maxsplit=1):
                texts[fields[0]] = "".join(fields[1:]).rpartition("\t")[2]
        except InputError as error:
            log.warning("Passing over transcripts: %s", error)
    return as_text([texts.get(stem(file), "") for file in audio])


def _find_tables(files: list[str]) -> list[Path]:
    order = METADATA + COMMON_VOICE
    found = [Path(file) for file in files if file.rpartition("/")[2] in order]
    found = [path for path in found if path.name in METADATA or (path.parent / "clips").is_dir()]
    return sorted(found, key=lambda path: order.index(path.name))


def _lists_whole_files(table: Listing, path: Path) -> bool:
    repeats_a_file = path.name in METADATA and len(set(table.file)) < len(table.file)
    return not (table.times or "channel" in table.given or repeats_a_file)


def _copy_labels(
    table: Listing, path: Path, listing: Listing, row_of_file: dict[str, int], is_unlabelled: np.ndarray
) -> None:
    """Give the folder's files the speakers and labels in a table, unless an earlier table has."""
    rows = np.array([row_of_file.get(file, -1) for file in table.file.tolist()], int)
    missing = int((rows < 0).sum())
    if missing:
        log.info("%s lists %s files that are not there.", path, f"{missing:,}")
    used = np.flatnonzero((rows >= 0) & is_unlabelled[rows])
    is_unlabelled[rows[used]] = False
    listing.has_table = True

    given = {role: table.given[role] for role in ("speaker", "recording") if role in table.given}
    for source, target in ((given, listing.given), (table.labels, listing.labels)):
        for name, values in source.items():
            if name not in target:
                target[name] = np.zeros(len(listing.file), TEXT)
            target[name][rows[used]] = values[used]
    if "speaker" in given and len(used):
        if listing.speaker_from_table is None:
            listing.speaker_from_table = np.zeros(len(listing.file), bool)
        listing.speaker_from_table |= np.strings.startswith(listing.file, f"{path.parent.as_posix()}/")
        listing.speakers_from = list(dict.fromkeys(listing.speakers_from + table.speakers_from))
