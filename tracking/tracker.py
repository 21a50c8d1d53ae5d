"""The seam between a job and wherever its metrics, figures and files go."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

log = logging.getLogger("cpc")

HEADLINES = (
    "loss.valid",
    "accuracy.valid",
    "speaker.accuracy",
    "error.valid",
    "abx.within",
    "abx.across",
    "phone.accuracy",
)
STEP_LOSS = "loss.train_step"  # the one metric that comes at every step


class Tracker:
    """Ignores everything. A subclass overrides what it can show."""

    def metrics(self, step: int, values: dict[str, float]) -> None: ...
    def results(self, values: dict[str, float]) -> None: ...
    def info(self, facts: dict[str, Any]) -> None: ...
    def histogram(self, step: int, tag: str, values: np.ndarray) -> None: ...
    def figure(self, step: int, tag: str, image: np.ndarray) -> None: ...
    def audio(self, step: int, tag: str, samples: np.ndarray) -> None: ...
    def embeddings(self, step: int, vectors: np.ndarray, labels: np.ndarray) -> None: ...
    def artifact(self, path: Path) -> None: ...
    def close(self) -> None: ...


class Trackers(Tracker):
    """Several at once. One that fails is dropped, and the job goes on."""

    def __init__(self, trackers: list[Tracker]) -> None:
        self.trackers = trackers
        for event in vars(Tracker):  # each of its methods goes to all of `trackers`
            if not event.startswith("_"):
                setattr(self, event, partial(self._send, event))

    def _send(self, event: str, *details: Any) -> None:
        for tracker in list(self.trackers):
            try:
                getattr(tracker, event)(*details)
            except Exception as error:
                self.trackers.remove(tracker)
                log.warning("%s stopped, and the run goes on without it: %s", type(tracker).__name__, error)
