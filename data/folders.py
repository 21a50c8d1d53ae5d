"""Folder trees: finding the audio, and reading speaker and recording off a path."""

import os
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from cpc_speech.data.entry import Entry, is_audio, stem
from cpc_speech.model.errors import InputError

# Each layout captures the speaker, then the recording if the path names one.
NAMED_LAYOUTS = (
    r"(\d+)/(\d+)/\1[-_]\2[-_][^/]+",  # LibriSpeech, LibriTTS
    r"(id\d{5})/([^/]+)/\d+\.\w+",  # VoxCeleb
    r"[^/]*/(p\d{3}|s5)/(\5_\d+)(?:_mic\d)?\.\w+",  # VCTK
    r"dr[1-8]/([fm][a-z]{3}\d)/([^/.]+)[^/]+",  # TIMIT
)
LAYOUT = re.compile("|".join(NAMED_LAYOUTS), re.IGNORECASE)
FLAT_LIBRISPEECH = re.compile(r"(\d+)-(\d+)-\d{4}\.\w+")
SUBSET = re.compile(
    r"(?:^|[-_])(?:(train(?:ing)?)|(dev|val|valid|validation)|(test(?:ing)?|eval))(?:[-_\d]|$)", re.IGNORECASE
)
CONTAINER = re.compile(r"(wavs?|flac|mp3|audios?|clips|data|speech|recordings)(\d+(_.*)?)?", re.IGNORECASE)


def find_audio(root: Path) -> Iterator[str]:
    """Every audio file under `root` that is not hidden. Links are followed, each folder once."""

    def refuse(error: OSError) -> None:
        raise error

    visited = set()
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        prefix = Path(folder).as_posix()
        yield from (f"{prefix}/{name}" for name in sorted(names) if is_audio(name) and name[0] != ".")


def read_folder(root: Path) -> Iterator[Entry]:
    files = list(find_audio(root))
    subsets = {}
    if (root / "clips").is_dir():  # Common Voice keeps its subsets in tables
        subsets = {
            table: match.lastindex for table in root.glob("*.tsv") if (match := SUBSET.search(table.stem))
        }
    for folder in {file.rpartition("/")[0] for file in files}:
        parts = Path(folder).relative_to(root).parts
        for depth, part in enumerate(parts, 1):
            if match := SUBSET.search(part):
                subsets[root.joinpath(*parts[:depth])] = match.lastindex
                break
    if len(set(subsets.values())) > 1:
        choices = ", ".join(str(subset) for subset in sorted(subsets))
        raise InputError(f"{root} holds both training and test subsets. Choose from: {choices}")
    return map(Entry, files)


def labels_from_path(file: str, root: str, speaker_pattern: re.Pattern[str] | None) -> tuple[str, str]:
    """Return the speaker ("" if unknown) and the recording. `root` ends with a slash."""
    relative = file.removeprefix(root)
    if speaker_pattern:
        match = speaker_pattern.search(relative)
        if not match or not match[1]:
            raise InputError(
                f"data.speaker_pattern '{speaker_pattern.pattern}' finds no speaker in {relative}"
            )
        folder = relative[match.end(1) :].rpartition("/")[0].partition("/")[2]
        return match[1], folder or stem(file)
    tail = file[len(file.rsplit("/", 3)[0]) + 1 :]
    if match := LAYOUT.fullmatch(tail) or FLAT_LIBRISPEECH.fullmatch(relative):
        assert match.lastindex
        return match[match.lastindex - 1], match[match.lastindex]
    speaker, recording = _labels_from_folder(relative.rpartition("/")[0])
    return speaker, recording or stem(file)


@lru_cache
def _labels_from_folder(relative: str) -> tuple[str, str]:
    folders = relative.split("/")
    while folders and (CONTAINER.fullmatch(folders[0]) or SUBSET.search(folders[0])):
        del folders[0]
    return folders[0] if folders else "", "/".join(folders[1:])
