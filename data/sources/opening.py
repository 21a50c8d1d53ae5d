"""From a path to its listing, by the reader that suits it."""

import logging
from collections import Counter
from pathlib import Path

from cpc_speech.configs.data import DataSettings
from cpc_speech.data.entry import is_audio
from cpc_speech.data.sources.folders import read_folder
from cpc_speech.data.sources.formats.kaldi import read_kaldi
from cpc_speech.data.sources.listing import Listing, as_text
from cpc_speech.data.sources.locating import locate_by_path
from cpc_speech.data.sources.manifests import read_manifest
from cpc_speech.data.sources.transcripts import check_transcripts
from cpc_speech.model.errors import InputError

log = logging.getLogger("cpc")


def read_listing(source: Path, audio_root: Path | None, settings: DataSettings) -> Listing:
    if not source.exists():
        raise InputError(f"corpus {source} does not exist")
    check_transcripts(settings)
    if settings.has_transcript_list:  # then data.text_column is a column of that list
        settings = settings.model_copy(update={"text_column": None})
    if source.name == "wav.scp":
        source = source.parent

    if (source / "wav.scp").exists():
        listing = locate_by_path(read_kaldi(source), source / "wav.scp", audio_root)
    elif source.is_dir():
        listing = read_folder(source, settings)
    elif is_audio(source.name):
        listing = Listing(as_text([source.as_posix()]), root=source.parent)
    else:
        listing = read_manifest(source, audio_root, settings)

    if not len(listing.file):
        others = f", only {count_suffixes(listing.passed_over)}" if listing.passed_over else ""
        raise InputError(f"{source} holds no audio (WAV, FLAC, MP3, M4A, Ogg and the like){others}")
    for name in ("text_column", "speaker_column"):
        if getattr(settings, name) is not None and not listing.has_table:
            log.warning(
                "data.%s does not apply to %s. To use a table's columns, give the table as corpus.",
                name,
                source,
            )
    return listing


def count_suffixes(counts: Counter[str]) -> str:
    return ", ".join(f"{suffix} ({count:,})" for suffix, count in counts.most_common())
