"""Reading run folders. Imports neither Sacred nor torch."""

import json
import math
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil

from cpc_speech.model.errors import InputError

SILENCE_MEANS_DEAD = timedelta(minutes=2)  # a live run's heart beats every 10 s


def process_identity() -> dict[str, float]:
    """Process ids are reused, so the start time goes with it."""
    process = psutil.Process()
    return {"pid": process.pid, "created": process.create_time()}


@dataclass(frozen=True)
class RunRecord:
    folder: Path

    def read(self, name: str) -> dict[str, Any]:
        path = self.folder / f"{name}.json"
        try:
            return json.loads(path.read_bytes())
        except (OSError, ValueError):
            raise InputError(f"{path} is missing or damaged") from None

    @cached_property
    def run(self) -> dict[str, Any]:
        return self.read("run")

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.read("config")

    @property
    def last_seen(self) -> datetime:
        times = (self.run.get(key) for key in ("stop_time", "heartbeat", "start_time"))
        return datetime.fromisoformat(next(filter(None, times)))

    @property
    def is_alive_here(self) -> bool | None:
        """None if the run was started on another machine."""
        identity = self.run["meta"].get("process")
        if not identity or self.run["host"]["hostname"] != platform.node():
            return None
        try:
            process = psutil.Process(identity["pid"])
            return (
                abs(process.create_time() - identity["created"]) < 2
                and process.status() != psutil.STATUS_ZOMBIE
            )
        except psutil.Error:
            return False

    @property
    def status(self) -> str:
        """Sacred's status, or DEAD for a run that was killed before it could record one."""
        if self.run["status"] != "RUNNING":
            return self.run["status"]
        alive = self.is_alive_here
        if alive is None:
            alive = datetime.now(UTC).replace(tzinfo=None) - self.last_seen < SILENCE_MEANS_DEAD
        return "RUNNING" if alive else "DEAD"

    def lineage(self, last_step: float = math.inf) -> Iterator[tuple[Path, float]]:
        """This run's folder and its ancestors', each with the last step that led here."""
        yield self.folder, last_step
        if parent := self.run["meta"].get("parent"):
            record = RunRecord((self.folder / parent["folder"]).resolve())
            if (record.folder / "run.json").exists() and record.run["start_time"] < self.run["start_time"]:
                yield from record.lineage(min(last_step, parent["step"]))


def list_runs(log_dir: Path) -> list[RunRecord]:
    """Oldest first."""
    folders = [path.parent for path in log_dir.glob("*/run.json") if path.parent.name.isdigit()]
    return [RunRecord(folder) for folder in sorted(folders, key=lambda folder: int(folder.name))]


def locate(reference: str, log_dir: str) -> Path:
    """The path that a run id, folder or file stands for."""
    by_id, as_path = Path(log_dir, reference), Path(reference).expanduser()
    if reference.isdigit() and by_id.exists():
        return by_id
    if not as_path.exists():
        raise InputError(
            f"there is no run {reference} in {log_dir}"
            if reference.isdigit()
            else f"{reference} does not exist"
        )
    return as_path.absolute()


def find_parent(resume: str | None, job: str | None, log_dir: str) -> RunRecord | None:
    """The run that this launch continues, if any. A requeued job prefers its own latest run."""
    parent = None
    for record in reversed(list_runs(Path(log_dir)) if job else []):
        if record.config.get("job") == job and record.run["command"] == "train":
            parent = record if record.run["status"] != "COMPLETED" else None
            break
    if parent and parent.status == "RUNNING" and parent.is_alive_here:
        raise InputError(f"job {job} is still running, as run {parent.folder.name}")
    if not parent and resume:
        parent = RunRecord(locate(resume, log_dir))
        if not (parent.folder / "run.json").exists() or parent.run["command"] != "train":
            raise InputError(f"resume={resume} is not the folder of a training run")
    return parent
