"""The ways to divide a corpus into utterances that a probe fits on and utterances that it tests on."""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cpc_speech.configs.commands import ProbeSettings
from cpc_speech.data.sources.manifests import read_ids
from cpc_speech.data.table import Table, number_texts, rank_within
from cpc_speech.model.errors import InputError

log = logging.getLogger("cpc")

ONE_IN = 5  # is held out


class Split(NamedTuple):
    """Two masks over the table's rows."""

    fit: np.ndarray
    test: np.ndarray


def listed_split(table: Table, settings: ProbeSettings) -> Split | None:
    """The user's own lists of ids, if there are any."""
    if not settings.test_split:
        return None
    test = _listed(table, settings.test_split)
    fit = _listed(table, settings.train_split) if settings.train_split else ~test
    if (fit & test).any():
        raise InputError(f"probe.train_split and probe.test_split both list {table.id[fit & test][0]}")
    return Split(fit, test)


def _listed(table: Table, path: str) -> np.ndarray:
    names = set(read_ids(Path(path)))
    found = np.array([name in names for name in table.id])
    if not found.any():
        raise InputError(f"{path} lists none of the corpus's utterances, whose ids are like {table.id[0]}")
    if absent := len(names) - found.sum():
        log.warning("%d of the %d ids in %s are not in the corpus.", absent, len(names), path)
    return found


def split_by_utterance(table: Table) -> Split:
    """Test on every fifth utterance of each speaker. Its copies from other microphones go with it."""
    takes = table.takes()
    first_rows = np.sort(np.unique(takes, return_index=True)[1])
    rank = rank_within(number_texts(table.speaker)[first_rows])
    tested_rows = first_rows[rank % ONE_IN == 1]  # from the second, so that one is left to fit on
    test = np.isin(takes, takes[tested_rows])
    return Split(~test, test)


def split_by_recording(table: Table) -> Split:
    """Test on the last recording of each speaker who has several."""
    pairs = list(zip(table.speaker, table.recording, strict=True))
    last: dict[str, str] = {}
    for name, recording in pairs:
        last[name] = max(recording, last.get(name, ""))
    is_last = np.array([last[name] == recording for name, recording in pairs])
    speaker = number_texts(table.speaker)
    test = is_last & np.isin(speaker, speaker[~is_last])
    return Split(~test, test)


def split_by_speaker(table: Table) -> Split:
    """Test on every fifth speaker, or on every fifth utterance if there are not several speakers."""
    if len(table.speakers) < 2:
        return split_by_utterance(table)
    held_out = set(table.speakers[::ONE_IN])
    test = np.array([name in held_out for name in table.speaker])
    return Split(~test, test)
