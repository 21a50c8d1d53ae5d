"""data.transcripts: transcripts that are kept apart from the corpus's own listing."""

import logging
import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from cpc_speech.configs.data import DataSettings, is_suffix
from cpc_speech.data.sources.formats.transcript_lists import read_transcript_list
from cpc_speech.data.sources.manifests import refuse_packed
from cpc_speech.data.sources.names import UtteranceNames
from cpc_speech.data.system.files import read_lines
from cpc_speech.data.table import TEXT, Table
from cpc_speech.model.errors import InputError

log = logging.getLogger("cpc")

# Read as plain text, these would teach a model their tags and times.
MARKUP = (".textgrid", ".eaf", ".xml", ".trs", ".cha", ".srt", ".vtt", ".ctm", ".stm", ".json", ".jsonl")
TIMIT_SPAN = re.compile(r"0 \d{4,} ")  # TIMIT puts the first and last sample before each sentence


def check_transcripts(settings: DataSettings) -> None:
    """What can be refused before the audio is scanned."""
    for source in settings.transcript_sources:
        refuse_packed(source)
        if source.lower().endswith(MARKUP):
            raise InputError(
                f"data.transcripts={source} is not plain text. List its utterances in a manifest with a "
                "`text` column, and give that as corpus"
            )
        if not is_suffix(source) and not os.path.isfile(source):
            raise InputError(
                f"data.transcripts={source} is not a file. Give a file of ids and texts, "
                "or a suffix such as .txt for one file beside each recording"
            )


def with_transcripts(table: Table, settings: DataSettings) -> Table:
    """Put data.transcripts in the column `text`. An utterance that they lack keeps the text that it has."""
    if not settings.transcript_sources or not len(table):
        return table
    found = _read_all(table, settings)
    labels = {name: table.labels(name) for name in table.label_names}
    texts = labels.setdefault("text", np.zeros(len(table), TEXT))
    keeps_own = texts != ""
    keeps_own[list(found)] = False

    sources = ", ".join(settings.transcript_sources)
    if not found:
        advice = _advice(table, settings)
        fault = f"data.transcripts={sources} has a transcript for none of the utterances. {advice}"
        if not keeps_own.any():
            raise InputError(fault)
        log.warning("%s. The corpus's own transcripts are used.", fault)  # as suits a valid_corpus
        return table
    log.info("Transcripts: %s of %s utterances, from %s", f"{len(found):,}", f"{len(table):,}", sources)
    if keeps_own.any():
        log.warning("%s other utterances keep the corpus's own transcripts.", f"{keeps_own.sum():,}")
    texts[list(found)] = list(found.values())
    return replace(table, sheet=labels, listed=np.arange(len(table)))


def _advice(table: Table, settings: DataSettings) -> str:
    source = settings.transcript_sources[0]
    if is_suffix(source):
        return f"There is no file such as {os.path.splitext(table.file[0])[0]}{source}"
    return f"Its lines should start with an id such as {table.id[0]}"


def _read_all(table: Table, settings: DataSettings) -> dict[int, str]:
    names = UtteranceNames(table)
    found: dict[int, str] = {}
    for source in settings.transcript_sources:
        if is_suffix(source):
            texts = _read_beside_audio(table, source)
        else:
            texts = read_transcript_list(Path(source), names, settings)
        for row, text in texts.items():
            if found.setdefault(row, text) != text:
                raise InputError(f"{source} and another of data.transcripts disagree about {table.id[row]}")
    return found


def _file_beside(audio: str, suffix: str) -> Path | None:
    """`a.txt` or `a.wav.txt` for `a.wav`."""
    for base in (os.path.splitext(audio)[0], audio):
        for spelling in (suffix, suffix.lower(), suffix.upper()):
            if os.path.isfile(base + spelling):
                return Path(base + spelling)
    return None


def _read_beside_audio(table: Table, suffix: str) -> dict[int, str]:
    utterances_in = Counter(table.file.tolist())
    texts = {}
    several_lines = []
    for row, audio in enumerate(table.file.tolist()):
        path = _file_beside(audio, suffix)
        if path is None:
            continue
        if utterances_in[audio] > 1:
            raise InputError(
                f"{path} is one transcript, but {audio} holds {utterances_in[audio]} utterances. "
                "Give data.transcripts a file with a line for each id"
            )
        lines = [line.strip() for line in read_lines(path) if line.strip()]
        if len(lines) > 1:
            several_lines.append(path)
        texts[row] = " ".join(lines)
    if several_lines:
        log.warning(
            "%d transcripts have several lines, which are joined, such as %s.",
            len(several_lines),
            several_lines[0],
        )
    if all(map(TIMIT_SPAN.match, texts.values())):
        return {row: TIMIT_SPAN.sub("", text, count=1) for row, text in texts.items()}
    return texts
