"""Reading run folders. Imports neither Sacred nor torch."""

import json
import logging
import math
import platform
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil
from pydantic import BaseModel, ConfigDict, FiniteFloat, NaiveDatetime

from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import BASELINES, PACKAGED_MODELS

log = logging.getLogger("cpc")

EXPERIMENT = "cpc-speech"
SILENCE_MEANS_DEAD = timedelta(minutes=2)  # a live run's heart beats every 10 s


def process_identity() -> dict[str, float]:
    """Process ids are reused, so the start time goes with it."""
    process = psutil.Process()
    return {"pid": process.pid, "created": process.create_time()}


class _Lenient(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Process(_Lenient):
    pid: int
    created: float


class Parent(_Lenient):
    folder: str
    step: int


class Meta(_Lenient):
    process: Process | None = None
    parent: Parent | None = None


class Host(_Lenient):
    hostname: str


class Experiment(_Lenient):
    name: str = ""


class Entry(_Lenient):
    """What is relied on in run.json."""

    command: str
    status: str
    experiment: Experiment = Experiment()
    host: Host
    meta: Meta
    start_time: NaiveDatetime
    heartbeat: NaiveDatetime | None = None
    stop_time: NaiveDatetime | None = None


class Info(_Lenient):
    """What is relied on in info.json."""

    step: int | None = None
    best_objective: str | None = None  # the kind of stage that the results' losses are of
    results: list[tuple[str, FiniteFloat]] = []


@dataclass(frozen=True)
class RunRecord:
    folder: Path

    def read(self, name: str, shape: Callable[..., Any] = dict) -> Any:
        path = self.folder / f"{name}.json"
        try:
            return shape(**json.loads(path.read_bytes() if path.is_file() else ""))
        except (OSError, ValueError, TypeError, RecursionError):
            raise InputError(f"{path} is missing or damaged") from None

    @cached_property
    def run(self) -> Entry:
        return self.read("run", Entry)

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.read("config")

    @property
    def own_name(self) -> str:
        """The one that `-n` gave it, if any."""
        name = self.run.experiment.name
        return "" if name == EXPERIMENT else name

    @property
    def last_seen(self) -> datetime:
        return self.run.stop_time or self.run.heartbeat or self.run.start_time

    @property
    def status(self) -> str:
        """Sacred's status, or DEAD for a run that was killed before it could record one."""
        return "DEAD" if self.run.status == "RUNNING" and not self._is_alive() else self.run.status

    @property
    def is_complete(self) -> bool:
        return (self.folder / "run.json").exists() and self.read("run").get("status") == "COMPLETED"

    def _is_alive(self) -> bool:
        identity = self.run.meta.process
        if not identity or self.run.host.hostname != platform.node():
            return datetime.now(UTC).replace(tzinfo=None) - self.last_seen < SILENCE_MEANS_DEAD
        try:
            process = psutil.Process(identity.pid)
            return abs(process.create_time() - identity.created) < 2 and process.status() != "zombie"
        except (psutil.Error, ValueError, OverflowError):
            return False

    def lineage(self, last_step: float = math.inf) -> Iterator[tuple[Path, float]]:
        """This run's folder and its ancestors', each with the last step that led here."""
        yield self.folder, last_step
        with suppress(InputError):  # an ancestor that is gone or damaged ends the line
            if parent := self.run.meta.parent:
                record = RunRecord((self.folder / parent.folder).resolve())
                if record.run.start_time < self.run.start_time:
                    yield from record.lineage(min(last_step, parent.step))


def list_runs(log_dir: Path) -> list[RunRecord]:
    """Oldest first."""
    folders = [path.parent for path in log_dir.glob("*/run.json") if path.parent.name.isdecimal()]
    return [RunRecord(folder) for folder in sorted(folders, key=lambda folder: int(folder.name))]


@contextmanager
def skipping(record: RunRecord) -> Iterator[None]:
    """One damaged run must not stand in the way of the others."""
    try:
        yield
    except InputError as error:
        log.warning("Skipping run %s: %s", record.folder.name, error)


def locate(reference: str, log_dir: str) -> Path:
    """The path that a run id, folder or file stands for."""
    if reference in PACKAGED_MODELS:
        return Path(reference)
    by_id = Path(log_dir, reference)
    as_path = Path(reference).expanduser()
    if reference.isdigit() and by_id.exists():
        return by_id
    if not as_path.exists():
        raise InputError(
            f"there is no run {reference} in {log_dir}"
            if reference.isdigit()
            else f"{reference} does not exist"
        )
    return as_path.absolute()


def locate_source(reference: str, log_dir: str) -> str | Path:
    """Like `locate`, for anything that gives features. Baselines and Hugging Face models stay names."""
    return reference if reference in BASELINES or reference.startswith("hf:") else locate(reference, log_dir)


def titles_of(references: list[str], log_dir: str) -> dict[str, str]:
    """What tables call each source of features: a run goes by its `-n` name, if it was given one."""
    names = {}
    for reference in references:
        place = locate_source(reference, log_dir)
        names[reference] = reference
        if isinstance(place, Path) and place.is_dir() and reference not in PACKAGED_MODELS:
            with suppress(InputError):
                names[reference] = RunRecord(place).own_name or reference
    counts = Counter([*names.values(), *BASELINES, "untrained", "chance"])
    return {
        reference: name if name == reference or counts[name] == 1 else f"{name} ({reference})"
        for reference, name in names.items()
    }


def find_parent(resume: str | None, job: str | None, log_dir: str) -> RunRecord | None:
    """The run that this launch continues, if any. A requeued job prefers its own latest run."""
    latest = _latest_run_of(job, Path(log_dir)) if job else None
    if latest and latest.run.status != "COMPLETED":
        return latest
    if not resume:
        return None
    parent = RunRecord(locate(resume, log_dir))
    if not parent.folder.is_dir() or "model" not in parent.config:
        raise InputError(f"resume={resume} is not the folder of a training run")
    return parent


def _latest_run_of(job: str, log_dir: Path) -> RunRecord | None:
    for record in reversed(list_runs(log_dir)):
        with skipping(record):
            if record.config.get("job") == job and record.run.command in ("train", "finetune"):
                return record
    return None
