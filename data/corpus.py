"""Any source, or list of sources, to one table of utterances sorted by id."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cpc_speech.configs.data import DataSettings
from cpc_speech.data.decoded import Access, decode
from cpc_speech.data.demo import demo_corpus
from cpc_speech.data.entry import stem
from cpc_speech.data.scan import VERSION, FlawPolicy, is_usable, scan
from cpc_speech.data.sources.listing import ROWS_PER_BLOCK, Listing
from cpc_speech.data.sources.opening import read_listing
from cpc_speech.data.sources.paths import label_by_path
from cpc_speech.data.sources.repeats import check_repeats, safe_id, with_unique_ids, without_copies
from cpc_speech.data.sources.spans import find_channels, find_spans
from cpc_speech.data.sources.transcripts import with_transcripts
from cpc_speech.data.table import NO_ROWS, TEXT, Table, hash_texts
from cpc_speech.data.wording import counted
from cpc_speech.model.audio import MAX_MISSING_SECONDS
from cpc_speech.model.errors import InputError
from cpc_speech.model.migrations import legacy_is_usable

log = logging.getLogger("cpc")

MAX_BAD_SHARE = 0.1
MAX_NAMED = 20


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


class Contents(NamedTuple):
    table: Table  # the usable utterances
    problems: dict[str, str]  # what is wrong with the others
    passed_over: Counter[str]  # files that are not audio, by suffix
    end_missing: list[str]  # files that are used although they lack their very end

    @property
    def files(self) -> int:
        return len(np.unique(self.table.stamp)) + len(self.problems)


def load_corpus(
    sources: str | Path | Sequence[str | Path] | None,
    audio_root: str | None = None,
    settings: DataSettings | None = None,
    legacy: bool = False,
) -> Corpus:
    """Read the sources and skip their bad files. `legacy` reads them as a run of format 1 or 2 did."""
    listed = [sources] if isinstance(sources, str | Path) else sources
    paths = [os.path.abspath(source) for source in listed] if listed else None
    policy = legacy_is_usable if legacy else is_usable
    contents = read_corpus(paths, audio_root, settings or DataSettings(), policy)
    if not len(contents.table):
        file, reason = next(iter(contents.problems.items()))
        raise InputError(f"{sources} holds no usable audio. For example, {file}: {reason}")
    bad_files = BadFiles(contents.files)
    bad_files.add(contents.problems)
    if contents.end_missing:
        log.info("%s", describe_end_missing(contents.end_missing))
    return Corpus(contents.table.with_legacy_digests() if legacy else contents.table, bad_files)


def describe_end_missing(files: list[str]) -> str:
    return (
        f"Cut short by {MAX_MISSING_SECONDS} s at most, and read all the same: "
        f"{counted(len(files), 'file')}, such as {files[0]}"
    )


def read_corpus(
    sources: str | list[str] | None,
    audio_root: str | None,
    settings: DataSettings,
    policy: FlawPolicy = is_usable,
) -> Contents:
    if sources is None:
        log.info("No corpus was given: using the SYNTHETIC demo corpus, which is not real speech.")
        sources = str(demo_corpus(settings))
    if audio_root and not os.path.isdir(audio_root):
        raise InputError(f"audio_root {audio_root} is not a folder")
    paths = [Path(source) for source in ([sources] if isinstance(sources, str) else sources)]
    # Every source is read before any is decoded, so that a fault in the last does not wait for that.
    listings = [read_listing(path, Path(audio_root) if audio_root else None, settings) for path in paths]
    passed_over = sum((listing.passed_over for listing in listings), Counter[str]())
    problems: dict[str, str] = {}
    end_missing: list[str] = []
    table = Table.join(
        [_tabulate(listings.pop(0), path, settings, policy, problems, end_missing) for path in paths]
    )
    table = without_copies(_ensure_decoded(table, problems))
    table = with_transcripts(with_unique_ids(table), settings)
    return Contents(table, problems, passed_over, list(dict.fromkeys(end_missing)))


def _ids(listing: Listing) -> np.ndarray:
    ids = np.zeros(len(listing.file), TEXT)
    given = listing.given.get("id", ids)
    for at in range(0, len(ids), ROWS_PER_BLOCK):
        rows = slice(at, at + ROWS_PER_BLOCK)
        names = zip(given[rows].tolist(), listing.file[rows].tolist(), strict=True)
        ids[rows] = [safe_id(name or stem(file)) for name, file in names]
    return ids


def _tabulate(
    listing: Listing,
    source: Path,
    settings: DataSettings,
    policy: FlawPolicy,
    problems: dict[str, str],
    end_missing: list[str],
) -> Table:
    """The listing's usable rows, in the order of their ids. The others are added to `problems`."""
    ids = _ids(listing)
    speaker, recording, speakers_from = label_by_path(listing, settings.speaker_pattern)
    cache = None if settings.decode_once is False else settings.cache
    scan_cache = settings.cache / "scans" / f"{hash_texts([str(source)])[0]}.{VERSION}.npz"
    headers = scan(listing.file, scan_cache, cache, policy)
    start, end, outside = find_spans(listing.times, headers, source, settings)
    channel, lacking = find_channels(listing, headers, source, settings)

    usable = start < end
    end_missing += headers.end_missing
    problems |= headers.problems
    problems |= dict.fromkeys(listing.file[(headers.rate > 0) & (headers.length == 0)].tolist(), "empty")
    for row, fault in (outside | lacking).items():
        usable[row] = False
        problems[f"{listing.file[row]} ({ids[row]})"] = fault
    columns: dict[str, Any] = {
        "id": ids,
        "file": listing.file,
        "start": start,
        "end": end,
        "channel": channel,
        "speaker": speaker,
        "recording": recording,
    }
    columns |= {name: getattr(headers, name) for name in ("rate", "stamp", "digest", "access")}
    order = np.argsort(ids, kind="stable")
    order = order[usable[order]]
    sheet = listing.labels
    timed = listing.times is not None
    # Let go of the unsorted columns, and sort one at a time, so that the table is never in memory twice.
    del ids, speaker, recording, headers
    listing.file = NO_ROWS
    listing.given = {}
    table = Table(**{name: columns.pop(name)[order] for name in list(columns)}, listed=order)  # type: ignore[arg-type]
    table = replace(table, sheet=sheet, speakers_from=tuple(speakers_from), cache=cache)
    check_repeats(table, source, timed)
    return table


def _ensure_decoded(table: Table, problems: dict[str, str]) -> Table:
    """The scan decodes what is new. This adds single channels, and whatever the cache has lost since."""
    if not table.cache:
        return table
    tracks = table.tracks()
    compressed = np.flatnonzero(table.access != Access.EXACT)
    _, first_of_track = np.unique(tracks[compressed], return_index=True)
    rows = np.sort(compressed[first_of_track]).tolist()
    results = decode([table.decoded(row, table.cache) for row in rows])
    failed = {row: result for row, result in zip(rows, results, strict=True) if isinstance(result, str)}
    if not failed:
        return table
    problems |= {table.file[row]: reason for row, reason in failed.items()}
    return table[~np.isin(tracks, tracks[list(failed)])]
