"""Speaker classification during training: of short held-out crops, across recordings where there are any."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
from torch import Tensor

from cpc_speech.data.batches.loader import WindowReader
from cpc_speech.data.batches.plan import WindowShape
from cpc_speech.data.batches.sample import sample_windows
from cpc_speech.data.split import hold_out
from cpc_speech.data.table import Table
from cpc_speech.model.layers.frontend import LogMel
from cpc_speech.model.settings import FRAME

CROP = 32 * FRAME  # longer crops leave a trained model too little to gain
CROPS_PER_WINDOW = 2
BATCH_SIZE = 64


def speaker_pairs(train: Table, valid: Table, limit: int) -> list[tuple[Table, Table]]:
    """For each speaker, the audio to enrol with and the audio to test."""
    if len(set(train.speakers) & set(valid.speakers)) < 2 <= len(valid.speakers):
        train, valid = hold_out(valid, one_in=2)  # the held-out speakers are new, so half of it enrols them
    across, within = [], []
    for name in sorted(set(train.speakers) & set(valid.speakers))[: 4 * limit]:
        enrol = train[train.speaker == name]
        test = valid[valid.speaker == name]
        within.append((enrol, test))
        elsewhere = enrol.recording != test.recording[0]
        if elsewhere.any():
            across.append((enrol[elsewhere], test[test.recording == test.recording[0]]))
        if len(across) == limit:
            break
    return across if len(across) > 1 else within[:limit]


class SpeakerTest:
    """Each crop's mean features go to the speaker whose enrolled mean is nearest by cosine."""

    def __init__(self, pairs: list[tuple[Table, Table]], windows: int) -> None:
        each = math.ceil(CROPS_PER_WINDOW * windows / len(pairs))
        shape = WindowShape(CROP, CROP, 0, 0)
        enrolling = [WindowReader(enrol) for enrol, _ in pairs]
        testing = [WindowReader(test) for _, test in pairs]
        self.enrolled = sample_windows(enrolling, shape, 2 * each, batch_size=BATCH_SIZE)
        self.tested = sample_windows(testing, shape, each, batch_size=BATCH_SIZE)
        self.names = np.unique(self.enrolled.speakers)
        self.samples = self.enrolled.samples + self.tested.samples
        self.problems = self.enrolled.problems | self.tested.problems

    def accuracy(self, features: Callable[[Tensor], Tensor]) -> float:
        enrolled, tested = (sample.frames(features).mean(1) for sample in (self.enrolled, self.tested))
        if not (np.isfinite(enrolled).all() and np.isfinite(tested).all()):
            return np.nan
        centre = enrolled.mean(0)
        means = np.stack([enrolled[self.enrolled.speakers == name].mean(0) for name in self.names]) - centre
        scores = (tested - centre) @ means.T / (np.linalg.norm(means, axis=1) + 1e-12)
        return float((self.names[scores.argmax(1)] == self.tested.speakers).mean())

    @cached_property
    def baselines(self) -> dict[str, float]:
        return {"speaker.chance": 1 / len(self.names), "speaker.logmel": self.accuracy(LogMel())}
