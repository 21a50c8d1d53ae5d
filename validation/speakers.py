"""Speaker classification during training: of short held-out crops, across recordings where there are any."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from torch import Tensor

from cpc_speech.data.plan import WindowShape
from cpc_speech.data.sample import sample_windows
from cpc_speech.data.split import hold_out
from cpc_speech.data.table import Table
from cpc_speech.model.layers.frontend import LogMel
from cpc_speech.model.settings import FRAME

CROP, CROPS_PER_WINDOW = 32 * FRAME, 2  # longer crops leave a trained model too little to gain


def speaker_pairs(train: Table, valid: Table, limit: int) -> list[tuple[Table, Table]]:
    """For each speaker, the audio to enrol with and the audio to test."""
    if len(set(train.speakers) & set(valid.speakers)) < 2 <= len(valid.speakers):
        train, valid = hold_out(valid, one_in=2)  # the held-out speakers are new, so half of it enrols them
    across, within = [], []
    for name in sorted(set(train.speakers) & set(valid.speakers))[: 4 * limit]:
        enrol, test = train[train.speaker == name], valid[valid.speaker == name]
        within.append((enrol, test))
        if (elsewhere := enrol.recording != test.recording[0]).any():
            across.append((enrol[elsewhere], test[test.recording == test.recording[0]]))
        if len(across) == limit:
            break
    return across if len(across) > 1 else within[:limit]


class SpeakerTest:
    """Each crop's mean features go to the speaker whose enrolled mean is nearest by cosine."""

    def __init__(self, pairs: list[tuple[Table, Table]], windows: int) -> None:
        each, shape = -(-CROPS_PER_WINDOW * windows // len(pairs)), WindowShape(CROP, CROP, 0, 0)
        self.enrolled = sample_windows([enrol for enrol, _ in pairs], shape, 2 * each, together=64)
        self.tested = sample_windows([test for _, test in pairs], shape, each, together=64)
        self.names = np.unique(self.enrolled.speakers)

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
