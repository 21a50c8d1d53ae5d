"""Reading speaker and recording off a file's path."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from cpc_speech.data.entry import stem
from cpc_speech.data.sources.listing import ROWS_PER_BLOCK, Listing
from cpc_speech.data.table import TEXT
from cpc_speech.model.errors import InputError

log = logging.getLogger("cpc")

YEAR, MONTH = r"(?:19|20)\d\d", r"(?:0?[1-9]|1[0-2])"
# Each layout captures the speaker, then the recording if the path names one.
LAYOUTS = {
    "LibriSpeech": rf"(?!{YEAR}/{MONTH}/)(\d+)/(\d+)/\1[-_]\2[-_][^/]+",
    "VoxCeleb": r"(id\d{5})/([^/]+)/\d+\.\w+",
    "VCTK": r"[^/]*/(p\d{3}|s5)/(\5_\d+)(?:_mic\d)?\.\w+",
    "TIMIT": r"dr[1-8]/([fm][a-z]{3}\d)/([^/.]+)[^/]+",
    "Speech Commands": r"[^/]*/[^/]*/(?:([0-9a-f]{8})_nohash_\d+\.\w+)()",
    "no speaker": r"[^/]*/(?:clips/common_voice_|_background_noise_/)[^/]+()()",
}
LAYOUT = re.compile("|".join(LAYOUTS.values()), re.IGNORECASE)
ORIGINS = [f"the paths, read as {name}" for name in LAYOUTS]
FLAT_LIBRISPEECH = re.compile(
    rf"(?!{YEAR}-\d\d?-|\d\d?-\d\d?-{YEAR}|{YEAR}{MONTH}\d\d-)(\d+)-(\d+)-\d{{4}}\.\w+"
)
SUBSET = re.compile(
    r"(?:^|[-_])(?:(train(?:ing)?)|(dev|val|valid|validation)|(test(?:ing)?|eval))(?:[-_\d]|$)", re.IGNORECASE
)
TRAIN = 1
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


def _subsets(tree: Tree) -> set[str]:
    """Which folders are subsets. Val and Dev are also people, and `test` may be a trial speaker."""
    kinds = {name: match.lastindex for name in tree if (match := SUBSET.search(name))}
    others = [name for name in tree if name not in kinds and not CONTAINER.fullmatch(name)]
    depth = {name: min(map(len, below)) for name, below in tree.items()}
    if TRAIN in kinds.values():
        return {*kinds, *(name for name in others if depth[name] and len(others) <= len(kinds))}
    people = {name for name in kinds if name in ("Val", "Dev")}
    if others and not (len({kinds[name] for name in kinds.keys() - people}) > 1 and len(others) < len(kinds)):
        return {name for name in kinds if depth[name] > max(depth[other] for other in others)}
    return set(kinds) - people if len(people) > 1 and people == set(kinds) else set(kinds)


def _not_speakers(tree: Tree) -> set[str]:
    found = _subsets(tree) | {name for name in tree if CONTAINER.fullmatch(name) or DATE.fullmatch(name)}
    rest = {name: {path[0] for path in below if path} for name, below in tree.items() if name not in found}
    if rest and all(rest.values()):
        is_calendar = all(
            re.fullmatch(YEAR, name) and all(re.fullmatch("0[1-9]|1[0-2]", inner) for inner in inside)
            for name, inside in rest.items()
        )
        if is_calendar:
            return found | {*rest, *(f"{name}/{inner}" for name, inside in rest.items() for inner in inside)}
        if all(map(PART.fullmatch, rest)):
            return set(tree)
    if len(tree) == 1 and rest:  # one folder around everything is the corpus, unless it holds sessions
        ((name, below),) = tree.items()
        inner = {next((part for part in path if not CONTAINER.fullmatch(part)), "") for path in below}
        if len(inner - {""}) > 1 and not any(
            SESSION.fullmatch(part) or DATE.fullmatch(part) for part in inner
        ):
            return {name}
    return found


def speaker_depths(folders: Iterable[str]) -> dict[str, int]:
    """For each relative folder, how many of its leading parts come before the speaker's."""
    depths: dict[str, int] = {}
    levels: list[tuple[list[str], list[list[str]]]] = [
        ([], [folder.split("/") if folder else [] for folder in folders])
    ]
    while levels:
        above, paths = levels.pop()
        tree: Tree = defaultdict(list)
        for path in paths:
            if path:
                tree[path[0]].append(path[1:])
            else:
                depths["/".join(above)] = len(above)
        skipped = _not_speakers(tree)
        for name, below in tree.items():
            if name not in skipped:
                depths |= {"/".join([*above, name, *path]): len(above) for path in below}
            elif any(f"{name}/{path[0]}" in skipped for path in below if path):  # a calendar has no speakers
                depths |= {"/".join([*above, name, *path]): len(above) + 1 + len(path) for path in below}
            else:
                levels.append(([*above, name], below))
    return depths


def common_folder(files: np.ndarray) -> str:
    folder = os.path.commonpath([os.path.dirname(files.min()), os.path.dirname(files.max())])
    return Path(folder).as_posix().rstrip("/") + "/"


class PathLabels:
    """The speaker ("" if unknown) and the recording of each file, and where the speakers came from."""

    def __init__(self, files: np.ndarray, root: Path | None, speaker_pattern: str | None) -> None:
        self.root = f"{root.as_posix().rstrip('/')}/" if root else common_folder(files)
        self.pattern = re.compile(speaker_pattern) if speaker_pattern else None
        self.origins: dict[str, None] = {}
        self.folders = {}
        relative = {file.removeprefix(self.root).rpartition("/")[0] for file in files}
        for folder, depth in speaker_depths(relative).items():
            parts = folder.split("/")
            origin = f"the folders in {self.root}{'/'.join(parts[:depth])}".rstrip("/")
            self.folders[folder] = "".join(parts[depth : depth + 1]), "/".join(parts[depth + 1 :]), origin

    def __call__(self, file: str) -> tuple[str, str]:
        relative = file.removeprefix(self.root)
        if self.pattern:
            speaker, recording, origin = "", "", "data.speaker_pattern"
            if (match := self.pattern.search(relative) or self.pattern.search(f"/{relative}")) and match[1]:
                speaker, recording = (
                    match[1],
                    match.string[match.end(1) :].rpartition("/")[0].partition("/")[2],
                )
        elif match := LAYOUT.fullmatch(file[len(file.rsplit("/", 3)[0]) + 1 :]) or FLAT_LIBRISPEECH.fullmatch(
            relative
        ):
            assert match.lastindex
            speaker, recording = match[match.lastindex - 1], match[match.lastindex]
            origin = ORIGINS[match.lastindex // 2 - 1]
        else:
            speaker, recording, origin = self.folders[relative.rpartition("/")[0]]
        if speaker:
            self.origins[origin] = None
        return speaker, recording or stem(file)


def label_by_path(listing: Listing, speaker_pattern: str | None) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Each row's speaker and recording, by its path unless listed, and where the speakers came from."""
    files, label = listing.file, PathLabels(listing.file, listing.root, speaker_pattern)
    speaker: np.ndarray = np.zeros(len(files), TEXT)
    recording = speaker.copy()
    for at in range(0, len(files), ROWS_PER_BLOCK):
        rows = slice(at, at + ROWS_PER_BLOCK)
        speaker[rows], recording[rows] = zip(*map(label, files[rows].tolist()), strict=True)
    if "recording" in listing.given:
        recording = np.where(listing.given["recording"] != "", listing.given["recording"], recording)

    if speaker_pattern and len(unmatched := files[speaker == ""]):
        fault = f"data.speaker_pattern '{speaker_pattern}' finds no speaker in "
        fault += f"{unmatched[0].removeprefix(label.root)} ({len(unmatched):,} of {len(files):,} files)"
        if 2 * len(unmatched) > len(files):
            raise InputError(fault)
        log.warning("%s. They are kept without one.", fault)
    if speaker_pattern or "speaker" not in listing.given:
        return speaker, recording, list(label.origins)
    if listing.described is None:
        return listing.given["speaker"], recording, listing.speakers_from
    by_path = list(label.origins) if (speaker[~listing.described] != "").any() else []
    speaker = np.where(listing.described, listing.given["speaker"], speaker)
    return speaker, recording, listing.speakers_from + by_path
