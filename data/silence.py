"""Digital silence: audio that does not vary, such as padding, a muted channel or a constant offset."""

import logging

import numpy as np

from cpc_speech.data.split import Split
from cpc_speech.data.table import Table
from cpc_speech.model.audio import AudioError
from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import FRAME, SAMPLE_RATE

log = logging.getLogger("cpc")

SILENT_RANGE = 4.5 / 32768  # two 16-bit steps either way, which allows for dither that was resampled
PIECE = 60 * SAMPLE_RATE
EXCERPTS = 200
EXCERPT_SAMPLES = SAMPLE_RATE // 4
REFUSE_ABOVE = 0.9
WARN_ABOVE = 0.5


def silent_frames(audio: np.ndarray) -> np.ndarray:
    """For each whole 10 ms frame, whether it is digital silence."""
    count = len(audio) // FRAME
    frames = audio[: count * FRAME].reshape(count, FRAME)
    return np.ptp(frames, axis=1) <= SILENT_RANGE


def silent_frames_of(table: Table, row: int) -> np.ndarray:
    """The same for an utterance, which is read in pieces."""
    offsets = range(0, table.end[row] - table.start[row], PIECE)
    return np.concatenate([silent_frames(table.read(row, offset, PIECE)) for offset in offsets])


def silent_share(table: Table) -> float:
    """An estimate, from excerpts at random places that are the same for every run."""
    lengths = table.length
    random = np.random.default_rng(0)
    silent = total = 0
    for row in random.choice(len(table), EXCERPTS, p=lengths / lengths.sum()).tolist():
        offset = int(random.integers(max(1, lengths[row] - EXCERPT_SAMPLES)))
        try:
            frames = silent_frames(table.read(row, offset, EXCERPT_SAMPLES))
        except AudioError:
            continue  # training names the file when it meets it
        silent += int(frames.sum())
        total += len(frames)
    return silent / max(1, total)


def check_not_silent(split: Split) -> None:
    """Silence is trivial to predict, so a loss on it looks perfect and means nothing."""
    for name, table in {"the training audio": split.train, "the held-out audio": split.valid}.items():
        share = silent_share(table)
        finding = f"about {share:.0%} of {name} is digital silence"
        if share > REFUSE_ABOVE:
            raise InputError(
                f"{finding}, which leaves nothing to learn or to score. "
                "Check that the right files and channel are read, and trim any padding"
            )
        if share > WARN_ABOVE:
            log.warning("%s, which flatters the loss. Trim any padding.", finding.capitalize())
