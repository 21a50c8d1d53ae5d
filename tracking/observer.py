"""Sacred's side of tracking: the observer that keeps the run folder, and the tracker that feeds observers."""

import json
import logging
import math
import threading
from pathlib import Path
from typing import Any

import numpy as np

from cpc_speech.data.system.files import atomic, write_atomically
from cpc_speech.tracking.curves import COLUMNS, Curves
from cpc_speech.tracking.sacred_compat import FileStorageObserver, Run, flatten
from cpc_speech.tracking.tracker import STEP_LOSS, Tracker

log = logging.getLogger("cpc")


class RunFolder(FileStorageObserver):
    """Sacred's file observer, changed so that a kill at any moment leaves every file whole."""

    def __init__(self, log_dir: Path) -> None:
        # The last of the observers, so that a database can choose the id.
        super().__init__(log_dir, copy_sources=False, priority=-1000)
        self.curves = Curves()
        self.lock = threading.Lock()
        self.has_failed = False

    def _make_dir(self, _id: int) -> None:
        """`run.json` comes last, so that a folder which has one has everything."""
        super()._make_dir(_id)
        Path(self.dir, "cout.txt").touch()
        for name, content in {"metrics.json": {}, "info.json": {}, "config.json": self.config}.items():
            self.save_json(content, name)

    def started_event(self, **event: Any) -> str:  # type: ignore[override]
        self.config = event["config"]
        proposed = str(event["_id"])  # by -i or by another observer
        if not proposed.isdecimal() or Path(self.basedir, proposed).exists():
            event["_id"] = None
        return super().started_event(**event)

    def _make_run_dir(self, _id: int | None) -> None:
        Path(self.basedir).mkdir(parents=True, exist_ok=True)
        if _id is None:
            super()._make_run_dir(None)  # takes the next free number
        else:
            self._make_dir(_id)

    def save_json(self, obj: Any, filename: str) -> None:
        with self.lock:  # the run and its heartbeat are two threads
            if filename == "metrics.json":  # large, and already made of plain values
                text = json.dumps(obj)
            else:
                snapshot = dict(obj)  # the other thread may add keys meanwhile
                text = json.dumps(flatten(snapshot), sort_keys=True, indent=2)
            try:
                write_atomically(Path(self.dir, filename), text.encode())
            except OSError as error:  # Sacred would drop the observer for good
                if not self.has_failed:
                    log.warning("The run's records cannot be updated: %s", error)
                self.has_failed = True

    def save_cout(self) -> None:
        """The console writes `cout.txt` itself, line by line."""

    def log_metrics(self, metrics_by_name: dict[str, Any], info: dict[str, Any]) -> None:
        for name, series in metrics_by_name.items():
            for step, value, time in zip(*(series[column] for column in COLUMNS), strict=True):
                self.curves.add(step, {name: value}, time)
        if metrics_by_name or self.has_failed:
            self.save_json(self.curves.to_json(), "metrics.json")


class SacredTracker(Tracker):
    def __init__(self, run: Run, folder: Path) -> None:
        self.run = run
        self.folder = folder
        self.figures: list[Path] = []

    def metrics(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            if name != STEP_LOSS and math.isfinite(value):
                self.run.log_scalar(name, float(value), step)

    def results(self, values: dict[str, float]) -> None:
        """What `runs` compares. They are stored as pairs: MongoDB dislikes dots in keys."""
        self.info({"results": [[name, value] for name, value in values.items() if math.isfinite(value)]})

    def info(self, facts: dict[str, Any]) -> None:
        self.run.info |= facts

    def figure(self, step: int, tag: str, image: np.ndarray) -> None:
        """The run folder keeps the latest version of each."""
        from PIL import Image

        path = self.folder / f"{tag.lower().replace('/', '-')}.png"
        with atomic(path) as png:
            Image.fromarray(image).save(png, "png", compress_level=1)
        if path not in self.figures:
            self.figures.append(path)

    def artifact(self, path: Path) -> None:
        self.run.add_artifact(path)

    def close(self) -> None:
        for path in self.figures:
            self.artifact(path)
