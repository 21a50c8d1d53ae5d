"""Sacred's file observer, changed so that a kill at any moment leaves every file whole."""

import json
import logging
import threading
from pathlib import Path
from typing import Any

from sacred.observers import FileStorageObserver
from sacred.serializer import flatten

from cpc_speech.data.files import write_atomically
from cpc_speech.tracking.curves import Curves

log = logging.getLogger("cpc")


class RunFolder(FileStorageObserver):
    def __init__(self, log_dir: Path) -> None:
        super().__init__(log_dir, copy_sources=False)
        self.curves = Curves()
        self.saved_changes = -1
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
        return super().started_event(**event)

    def save_json(self, obj: Any, filename: str) -> None:
        plain = filename == "metrics.json"  # large, and already made of plain values
        with self.lock:  # and the copy below, because the run and its heartbeat are two threads
            text = json.dumps(obj) if plain else json.dumps(flatten(dict(obj)), sort_keys=True, indent=2)
            try:
                write_atomically(Path(self.dir, filename), text.encode())
            except OSError as error:  # Sacred would drop the observer for good
                if not self.has_failed:
                    log.warning("The run's records cannot be updated: %s", error)
                self.has_failed, self.saved_changes = True, -1

    def save_cout(self) -> None:
        """The console writes `cout.txt` itself, line by line."""

    def log_metrics(self, metrics_by_name: dict[str, Any], info: dict[str, Any]) -> None:
        for name, series in metrics_by_name.items():  # from `_run.log_scalar`
            for step, value in zip(series["steps"], series["values"], strict=True):
                self.curves.add(step, {name: value})
        if self.saved_changes != self.curves.changes:
            self.saved_changes = self.curves.changes
            self.save_json(self.curves.to_json(), "metrics.json")
