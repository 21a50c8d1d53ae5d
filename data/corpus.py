"""Any source, or list of sources, to one table of utterances sorted by id."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from cpc_speech.configs.data import DataSettings
from cpc_speech.data.demo import demo_corpus
from cpc_speech.data.entry import Entry, is_audio, stem
from cpc_speech.data.folders import labels_from_path, read_folder
from cpc_speech.data.kaldi import read_kaldi
from cpc_speech.data.manifests import locate, read_manifest
from cpc_speech.data.scan import scan
from cpc_speech.data.table import TEXT, Table, hash_texts
from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import SAMPLE_RATE

log = logging.getLogger("cpc")

ROWS_PER_BLOCK = 4096
MAX_BAD_SHARE = 0.1
MAX_NAMED = 20
SEGMENT_SLACK = SAMPLE_RATE // 2  # rounded end times may overshoot their file


class BadFiles:
    """Counts and names the files that are skipped, and stops the job when there are too many."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.reasons: dict[str, str] = {}

    def add(self, problems: dict[str, str]) -> None:
        new = {file: reason for file, reason in problems.items() if file not in self.reasons}
        named = len(self.reasons)
        self.reasons |= new
        if len(self.reasons) > MAX_BAD_SHARE * self.total:
            file, reason = next(iter(new.items()))
            raise InputError(
                f"{len(self.reasons):,} of {self.total:,} audio files are bad, more than a tenth, "
                f"such as {file}: {reason}. `inspect` lists them all"
            )
        for file, reason in islice(new.items(), max(0, MAX_NAMED - named)):
            log.warning("Skipping %s: %s", file, reason)
        if new and len(self.reasons) > MAX_NAMED:
            log.warning("%d bad files so far. `inspect` lists them all.", len(self.reasons))


@dataclass(frozen=True)
class Corpus:
    table: Table
    bad_files: BadFiles


def load_corpus(sources: str | list[str] | None, audio_root: str | None, settings: DataSettings) -> Corpus:
    """Read the sources and skip their bad files."""
    table, problems, files = read_corpus(sources, audio_root, settings)
    if not len(table):
        file, reason = next(iter(problems.items()))
        raise InputError(f"{sources} holds no usable audio. For example, {file}: {reason}")
    bad_files = BadFiles(files)
    bad_files.add(problems)
    return Corpus(table, bad_files)


def read_corpus(
    sources: str | list[str] | None, audio_root: str | None, settings: DataSettings
) -> tuple[Table, dict[str, str], int]:
    """Return the usable utterances, what is wrong with the others, and the number of files."""
    if sources is None:
        log.info("No corpus was given: using the SYNTHETIC demo corpus, which is not real speech.")
        sources = str(demo_corpus(settings.cache))
    if audio_root and not os.path.isdir(audio_root):
        raise InputError(f"audio_root {audio_root} is not a folder")
    tables = []
    problems: dict[str, str] = {}
    for source in [sources] if isinstance(sources, str) else sources:
        table, found = _read_source(Path(source), Path(audio_root) if audio_root else None, settings)
        tables.append(table)
        problems |= found
    table = _with_unique_ids(Table.join(tables))
    return table, problems, len(np.unique(table.stamp)) + len(problems)


def _entries(source: Path, audio_root: Path | None) -> tuple[Iterator[Entry], Path | None]:
    """The source's entries, and the folder that speakers' folders lie in, if that is known."""
    if not source.exists():
        raise InputError(f"corpus {source} does not exist")
    if source.name == "wav.scp":
        source = source.parent
    if (source / "wav.scp").exists():
        return locate(read_kaldi(source), source / "wav.scp", audio_root), audio_root
    if source.is_dir():
        return read_folder(source), source
    if is_audio(source.name):
        return iter([Entry(source.as_posix())]), source.parent
    return read_manifest(source, audio_root), audio_root


def _columns(entries: Iterator[Entry], source: Path) -> list[np.ndarray]:
    """Turn entries into arrays a block at a time, so that they never all exist as objects."""
    columns: list[list[np.ndarray]] = [[] for _ in Entry._fields]
    types: list[DTypeLike] = [TEXT, TEXT, TEXT, TEXT, np.float64, np.float64, np.bool_]
    while block := list(islice(entries, ROWS_PER_BLOCK)):
        for column, values, dtype in zip(columns, zip(*block, strict=True), types, strict=True):
            try:
                column.append(np.array(values, dtype))
            except UnicodeEncodeError as error:
                raise InputError(f"the file name {error.object!a} is not UTF-8: rename it") from None
    if not columns[0]:
        raise InputError(f"{source} holds no audio (WAV, FLAC, MP3, Ogg, Opus or SPHERE)")
    return [np.concatenate(columns.pop(0)) for _ in types]


def _common_folder(files: np.ndarray) -> str:
    folder = os.path.commonpath([os.path.dirname(files.min()), os.path.dirname(files.max())])
    return Path(folder).as_posix().rstrip("/") + "/"


def _fill_in_labels(columns: list[np.ndarray], root: Path | None, speaker_pattern: str | None) -> None:
    """Take from each file's path what its entry leaves empty."""
    file, name, speaker, recording = columns[:4]
    prefix = f"{root.as_posix().rstrip('/')}/" if root else _common_folder(file)
    pattern = re.compile(speaker_pattern) if speaker_pattern else None
    labelled = bool((speaker != "").any()) and not pattern
    for at in range(0, len(file), ROWS_PER_BLOCK):
        rows = slice(at, at + ROWS_PER_BLOCK)
        files = file[rows].tolist()
        found = [labels_from_path(f, prefix, pattern) for f in files]
        if not labelled:
            speaker[rows] = [labels[0] for labels in found]
        recordings = zip(recording[rows].tolist(), found, strict=True)
        recording[rows] = [given or labels[1] for given, labels in recordings]
        names = zip(name[rows].tolist(), files, strict=True)  # ids become file names
        name[rows] = [given.replace("/", "-").replace("\\", "-") if given else stem(f) for given, f in names]


def _read_source(
    source: Path, audio_root: Path | None, settings: DataSettings
) -> tuple[Table, dict[str, str]]:
    entries, root = _entries(source, audio_root)
    columns = _columns(entries, source)
    _fill_in_labels(columns, root, settings.speaker_pattern)
    order = np.argsort(columns[1], kind="stable")
    # One column at a time, so that the table is never in memory twice.
    file, name, speaker, recording, start, end, in_samples = (columns.pop(0)[order] for _ in Entry._fields)

    frames, rate, stamp, digest, problems = scan(
        file, settings.cache / "scans" / f"{hash_texts([str(source)])[0]}.npz"
    )
    rate = rate.clip(min=1)
    length = frames * SAMPLE_RATE // rate
    scale = np.where(in_samples, SAMPLE_RATE / rate, SAMPLE_RATE)
    start, end = np.rint(start * scale), np.rint(end * scale)
    outside = (start >= np.minimum(end, length)) | (np.isfinite(end) & (end > length + SEGMENT_SLACK))
    for row in np.flatnonzero(outside & (frames > 0)):
        span = f"{start[row] / SAMPLE_RATE:g} to {end[row] / SAMPLE_RATE:g} s"
        problems[f"{file[row]} ({name[row]})"] = f"{span} is not within its {length[row] / SAMPLE_RATE:g} s"
    start, end = (np.minimum(times, length).astype(np.int64) for times in (start, end))
    table = Table(name, file, start, end, speaker, recording, rate.astype(np.int32), stamp, digest)
    return table[~outside] if outside.any() else table, problems


def _with_unique_ids(table: Table) -> Table:
    """Drop rows that are listed twice, give rows that share an id longer ones, and sort."""
    _, first = np.unique(table.stamp + table.keys(), return_index=True)
    if len(first) < len(table):
        table = table[np.sort(first)]
    table = _sorted(table)
    repeats = np.flatnonzero(table.id[:-1] == table.id[1:])
    if len(clashing := np.union1d(repeats, repeats + 1)):
        ids, prefix = table.id.copy(), _common_folder(table.file[clashing])
        taken = Counter(ids)
        _, file_of, segments = np.unique(table.stamp, return_inverse=True, return_counts=True)
        for row in clashing:
            longer = os.path.splitext(table.file[row].removeprefix(prefix))[0].replace("/", "-")
            if segments[file_of[row]] > 1:
                longer += f"-{table.start[row] * 1000 // SAMPLE_RATE:09d}"
            taken[longer] += 1
            ids[row] = longer if taken[longer] == 1 else f"{longer}~{taken[longer]}"
        table = _sorted(replace(table, id=ids))
    return table


def _sorted(table: Table) -> Table:
    in_order = (table.id[:-1] <= table.id[1:]).all()
    return table if in_order else table[np.argsort(table.id, kind="stable")]
