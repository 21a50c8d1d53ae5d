"""From a path to its listing, by the reader that suits it."""

from collections import Counter
from pathlib import Path

from cpc_speech.configs.data import DataSettings
from cpc_speech.data.entry import is_audio
from cpc_speech.data.sources.folders import read_folder
from cpc_speech.data.sources.kaldi import read_kaldi
from cpc_speech.data.sources.listing import Listing, as_text
from cpc_speech.data.sources.manifests import locate, read_manifest
from cpc_speech.model.errors import InputError


def read_listing(source: Path, audio_root: Path | None, settings: DataSettings) -> Listing:
    if not source.exists():
        raise InputError(f"corpus {source} does not exist")
    if source.name == "wav.scp":
        source = source.parent
    if (source / "wav.scp").exists():
        listing = locate(read_kaldi(source), source / "wav.scp", audio_root)
    elif source.is_dir():
        listing = read_folder(source, settings)
    elif is_audio(source.name):
        listing = Listing(as_text([source.as_posix()]), root=source.parent)
    else:
        listing = read_manifest(source, audio_root, settings)
    if not len(listing.file):
        others = f", only {count_suffixes(listing.passed_over)}" if listing.passed_over else ""
        raise InputError(f"{source} holds no audio (WAV, FLAC, MP3, M4A, Ogg and the like){others}")
    return listing


def count_suffixes(counts: Counter[str]) -> str:
    return ", ".join(f"{suffix} ({count:,})" for suffix, count in counts.most_common())
