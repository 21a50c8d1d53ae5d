"""Finding the audio files that a manifest names, by path or by id."""

import os
import re
from pathlib import Path

import numpy as np

from cpc_speech.data.entry import format_rank, is_audio, stem
from cpc_speech.data.sources.listing import Listing, NotAManifest, as_text
from cpc_speech.data.system.files import find_files

FILES_TO_TRY = 100
ROOT_PLACEHOLDER = re.compile(r"^(\$\w+|\$?\{\w+\})/")  # SpeechBrain's {data_root}


def locate_by_path(
    listing: Listing, manifest: Path, audio_root: Path | None, stated_root: Path | None = None
) -> Listing:
    """Make relative paths absolute, against the first folder that holds the manifest's files."""
    files = np.strings.replace(listing.file, "\\", "/")
    for row in np.flatnonzero(np.strings.startswith(files, "$") | np.strings.startswith(files, "{")):
        files[row] = ROOT_PLACEHOLDER.sub("", files[row])
    has_drive_letter = np.strings.find(files, ":/", 1, 3) >= 0
    is_relative = ~np.strings.startswith(files, "/") & ~has_drive_letter

    folders = _folders_to_try(manifest, audio_root, stated_root)
    relative = np.flatnonzero(is_relative)
    sample = files[relative[:: 1 + len(relative) // FILES_TO_TRY]].tolist()
    found = [
        sum(os.path.isfile(folder / file) for file in sample) if folder.is_dir() else 0 for folder in folders
    ]
    if sample and not any(found):
        where = f"under {audio_root}" if audio_root else "beside it, above it or in the working directory"
        raise NotAManifest(f"{manifest}: its files, such as {sample[0]}, are not {where}. Set audio_root")

    prefix = folders[found.index(max(found))].as_posix().rstrip("/") + "/"
    files = prefix + files if is_relative.all() else np.where(is_relative, prefix + files, files)
    for row in np.flatnonzero(np.strings.find(files, "./") >= 0):
        files[row] = Path(os.path.abspath(files[row])).as_posix()
    listing.file = files
    listing.root = audio_root
    return listing


def _folders_to_try(manifest: Path, audio_root: Path | None, stated_root: Path | None) -> list[Path]:
    bases = [audio_root] if audio_root else [*manifest.parents, Path.cwd()]
    if stated_root and not audio_root:
        bases = [base / stated_root for base in bases] + bases
    folders = [folder for base in bases for folder in (base, base / "clips")]  # Common Voice
    return [*folders, (audio_root or manifest.parent) / "audio" / manifest.stem]  # FLEURS


def locate_by_id(listing: Listing, manifest: Path, audio_root: Path | None) -> Listing:
    """Replace each id in `listing.file` by the audio file of that name, at any depth."""
    root = audio_root or manifest.parent
    ids = [stem(name) if is_audio(name) else name for name in listing.file.tolist()]
    wanted = set(ids)
    files: dict[str, str] = {}
    for file in filter(is_audio, find_files(root)):
        name = stem(file)
        if name not in wanted:
            continue
        earlier = files.get(name, file)
        if os.path.dirname(earlier) != os.path.dirname(file):
            raise NotAManifest(f"{manifest}: id {name} is both {earlier} and {file}. List paths instead")
        files[name] = min(earlier, file, key=format_rank)
    if not files:
        raise NotAManifest(f"{manifest}: none of its ids is an audio file under {root}. Set audio_root")
    # An id without a file is reported by the scan, like any missing file.
    listing.file = as_text([files.get(name, f"{root.as_posix()}/{name}") for name in ids])
    listing.root = audio_root
    return listing
