"""Reading speaker and recording off a file's path."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cpc_speech.data.entry import stem
from cpc_speech.data.sources.listing import ROWS_PER_BLOCK, Listing
from cpc_speech.data.table import TEXT
from cpc_speech.model.errors import InputError

log = logging.getLogger("cpc")

YEAR = r"(?:19|20)\d\d"
MONTH = r"(?:0?[1-9]|1[0-2])"
# The last three parts of a path in well-known corpora.
LAYOUTS = {
    name: re.compile(pattern, re.IGNORECASE)
    for name, pattern in {
        "LibriSpeech": rf"(?!{YEAR}/{MONTH}/)(?P<speaker>\d+)/(?P<recording>\d+)/\1[-_]\2[-_][^/]+",
        "VoxCeleb": r"(?P<speaker>id\d{5})/(?P<recording>[^/]+)/\d+\.\w+",
        "VCTK": r"[^/]*/(?P<speaker>p\d{3}|s5)/(?P<recording>\1_\d+)(?:_mic\d)?\.\w+",
        "TIMIT": r"dr[1-8]/(?P<speaker>[fm][a-z]{3}\d)/(?P<recording>[^/.]+)[^/]+",
        "Speech Commands": r"[^/]*/[^/]*/(?P<speaker>[0-9a-f]{8})_nohash_\d+\.\w+",
        "audio with no speaker": r"[^/]*/(?:clips/common_voice_|_background_noise_/)[^/]+",
    }.items()
}
# LibriSpeech's files without their folders. Dates have the same shape.
FLAT_LIBRISPEECH = re.compile(
    rf"(?!{YEAR}-\d\d?-|\d\d?-\d\d?-{YEAR}|{YEAR}{MONTH}\d\d-)"
    r"(?P<speaker>\d+)-(?P<recording>\d+)-\d{4}\.\w+"
)
SUBSET = re.compile(
    r"(?:^|[-_])(?:(?P<train>train(?:ing)?)|(?P<dev>dev|val|valid|validation)|(?P<test>test(?:ing)?|eval))"
    r"(?:[-_\d]|$)",
    re.IGNORECASE,
)
# Folders that only hold the audio, such as `wavs`, `wav48` and `audio_16k`.
CONTAINER = re.compile(
    r"(wavs?|flac|mp3|aac|m4a|ogg|opus|sph|aiff|audios?|clips|data|speech|recordings)(\d+(_.*)?|_?\d+k(hz)?)?",
    re.IGNORECASE,
)
DATE = re.compile(rf"{YEAR}[-_.]\d\d([-_.]\d\d)?|\d\d?[-_.]\d\d?[-_.]{YEAR}")
# Names of the parts of a corpus, when all the folders of a level have them and hold further folders.
PART = re.compile(
    r"small|medium|large|duplicate|clean|other|noisy|(fe)?male|(wo)?men|\d+(h|min)|dr[1-8]"
    r"|(part|batch|shard|split|set|subset|fold|dis[ck]|cd|vol)[-_ ]?\d+"
    r"|(en|de|fr|es|it|pt|nl|ru|zh|ja|ko|pl|ar|hi|tr|sv)([-_][a-z]{2})?"
    r"|english|german|french|spanish|italian|portuguese|dutch|russian|chinese|japanese|korean|polish",
    re.IGNORECASE,
)
SESSION = re.compile(
    r"(sess(ion)?|take|day|chapter|ch|book|rec(ording)?|video|r)[-_ ]?\d+|[a-z]{3,6}day", re.IGNORECASE
)
Tree = dict[str, list[list[str]]]  # the folders of one level, and the paths below each


class PathLabel(NamedTuple):
    speaker: str  # "" if the path names none
    recording: str
    origin: str  # how the speaker was found, for messages


def subset_kind(name: str) -> str | None:
    """train, dev or test, for a name such as `train-clean-100`."""
    match = SUBSET.search(name)
    return match.lastgroup if match else None


def _subsets(tree: Tree) -> set[str]:
    """Which folders are subsets. Val and Dev are also people, and `test` may be a trial speaker."""
    kinds = {name: subset_kind(name) for name in tree if subset_kind(name)}
    others = [name for name in tree if name not in kinds and not CONTAINER.fullmatch(name)]
    depth = {name: min(map(len, below)) for name, below in tree.items()}
    if "train" in kinds.values():
        # A few folders of folders beside `train` are further subsets, such as `extra`.
        further = [name for name in others if depth[name]] if len(others) <= len(kinds) else []
        return {*kinds, *further}
    people = kinds.keys() & {"Val", "Dev"}
    has_dev_and_test = len({kinds[name] for name in kinds.keys() - people}) > 1
    if others and not (has_dev_and_test and len(others) < len(kinds)):
        # Among speakers, a subset shows by having a level of speakers of its own.
        speakers_depth = max(depth[name] for name in others)
        return {name for name in kinds if depth[name] > speakers_depth}
    if len(people) > 1 and people == kinds.keys():
        return set()
    return set(kinds)


def _is_year_of_months(name: str, subfolders: set[str]) -> bool:
    return bool(re.fullmatch(YEAR, name)) and all(re.fullmatch("0[1-9]|1[0-2]", sub) for sub in subfolders)


def _wraps_speakers(below: list[list[str]]) -> bool:
    """Whether a lone folder holds several speakers, and not the sessions of one."""
    inner = {next((part for part in path if not CONTAINER.fullmatch(part)), "") for path in below} - {""}
    return len(inner) > 1 and not any(SESSION.fullmatch(part) or DATE.fullmatch(part) for part in inner)


def _not_speakers(tree: Tree) -> set[str]:
    """The folders of this level that are not speakers. A calendar's months are listed as `year/month`."""
    found = _subsets(tree) | {name for name in tree if CONTAINER.fullmatch(name) or DATE.fullmatch(name)}
    subfolders = {
        name: {path[0] for path in below if path} for name, below in tree.items() if name not in found
    }
    if not subfolders:
        return found
    if all(subfolders.values()):
        if all(_is_year_of_months(name, months) for name, months in subfolders.items()):
            months = {f"{year}/{month}" for year in subfolders for month in subfolders[year]}
            return found | set(subfolders) | months
        if all(map(PART.fullmatch, subfolders)):
            return set(tree)
    if len(tree) == 1 and _wraps_speakers(*tree.values()):
        return set(tree)
    return found


def speaker_depths(folders: Iterable[str]) -> dict[str, int]:
    """For each relative folder, how many of its leading parts come before the speaker's."""
    depths: dict[str, int] = {}

    def visit(above: list[str], paths: list[list[str]]) -> None:
        tree: Tree = defaultdict(list)
        for path in paths:
            if path:
                tree[path[0]].append(path[1:])
            else:
                depths["/".join(above)] = len(above)
        skipped = _not_speakers(tree)
        for name, below in tree.items():
            is_calendar = any(f"{name}/{path[0]}" in skipped for path in below if path)
            if name in skipped and not is_calendar:
                visit([*above, name], below)
                continue
            for path in below:
                parts = [*above, name, *path]
                depths["/".join(parts)] = len(parts) if is_calendar else len(above)  # a calendar names no one

    visit([], [folder.split("/") if folder else [] for folder in folders])
    return depths


def common_folder(files: np.ndarray) -> str:
    folder = os.path.commonpath([os.path.dirname(files.min()), os.path.dirname(files.max())])
    return Path(folder).as_posix().rstrip("/") + "/"


class PathLabels:
    """The speaker ("" if unknown) and the recording of each file, and where the speakers came from."""

    def __init__(self, files: np.ndarray, root: Path | None, speaker_pattern: str | None) -> None:
        self.root = f"{root.as_posix().rstrip('/')}/" if root else common_folder(files)
        self.pattern = re.compile(speaker_pattern) if speaker_pattern else None
        self.origins: dict[str, None] = {}  # a set that keeps its order
        self.by_folder = {}
        folders = {file.removeprefix(self.root).rpartition("/")[0] for file in files}
        for folder, depth in speaker_depths(folders).items():
            parts = folder.split("/")
            self.by_folder[folder] = PathLabel(
                speaker=parts[depth] if depth < len(parts) else "",
                recording="/".join(parts[depth + 1 :]),
                origin=f"the folders in {self.root}{'/'.join(parts[:depth])}".rstrip("/"),
            )

    def __call__(self, file: str) -> tuple[str, str]:
        relative = file.removeprefix(self.root)
        if self.pattern:
            label = _by_pattern(self.pattern, relative)
        else:
            label = _by_layout(file, relative) or self.by_folder[relative.rpartition("/")[0]]
        if label.speaker:
            self.origins[label.origin] = None
        return label.speaker, label.recording or stem(file)


def _by_pattern(pattern: re.Pattern[str], relative: str) -> PathLabel:
    match = pattern.search(relative) or pattern.search(f"/{relative}")
    if not match or not match[1]:
        return PathLabel("", "", "")
    after_speaker = match.string[match.end(1) :]
    folders_below = after_speaker.split("/")[1:-1]
    return PathLabel(match[1], "/".join(folders_below), "data.speaker_pattern")


def _by_layout(file: str, relative: str) -> PathLabel | None:
    ending = "/".join(file.rsplit("/", 3)[1:])
    for name, layout in LAYOUTS.items():
        if match := layout.fullmatch(ending):
            groups = match.groupdict()
            return PathLabel(
                groups.get("speaker", ""), groups.get("recording", ""), f"the paths, read as {name}"
            )
    if match := FLAT_LIBRISPEECH.fullmatch(relative):
        return PathLabel(match["speaker"], match["recording"], "the paths, read as LibriSpeech")
    return None


def label_by_path(listing: Listing, speaker_pattern: str | None) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Each row's speaker and recording, by its path unless listed, and where the speakers came from."""
    files = listing.file
    labels = PathLabels(files, listing.root, speaker_pattern)
    speaker: np.ndarray = np.zeros(len(files), TEXT)
    recording = speaker.copy()
    for at in range(0, len(files), ROWS_PER_BLOCK):
        rows = slice(at, at + ROWS_PER_BLOCK)
        speaker[rows], recording[rows] = zip(*map(labels, files[rows].tolist()), strict=True)
    if "recording" in listing.given:
        recording = np.where(listing.given["recording"] != "", listing.given["recording"], recording)

    if speaker_pattern:
        _check_unmatched(files[speaker == ""], len(files), speaker_pattern, labels.root)
    if speaker_pattern or "speaker" not in listing.given:
        return speaker, recording, list(labels.origins)
    from_table = listing.speaker_from_table
    if from_table is None:
        return listing.given["speaker"], recording, listing.speakers_from
    origins = list(labels.origins) if (speaker[~from_table] != "").any() else []
    speaker = np.where(from_table, listing.given["speaker"], speaker)
    return speaker, recording, listing.speakers_from + origins


def _check_unmatched(unmatched: np.ndarray, total: int, speaker_pattern: str, root: str) -> None:
    if not len(unmatched):
        return
    fault = (
        f"data.speaker_pattern '{speaker_pattern}' finds no speaker in "
        f"{unmatched[0].removeprefix(root)} ({len(unmatched):,} of {total:,} files)"
    )
    if 2 * len(unmatched) > total:
        raise InputError(fault)
    log.warning("%s. They are kept without one.", fault)
