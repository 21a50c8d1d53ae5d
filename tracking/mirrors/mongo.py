"""MongoDB as a mirror of run folders, in Sacred's schema.

The one operation is "make the database equal this folder". It is safe to repeat, so catching up
after an outage and `sync` are the same thing as mirroring a live run.
"""

import logging
import threading
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from pymongo import MongoClient
from pymongo.database import Database
from pymongo.errors import ConnectionFailure, DuplicateKeyError, OperationFailure, PyMongoError

from cpc_speech.model.errors import InputError
from cpc_speech.tracking.records import RunRecord, list_runs, skipping

log = logging.getLogger("cpc")

SECONDS_BETWEEN_COPIES = 5
SECONDS_TO_FINISH = 6
MAX_OUTPUT_BYTES = 1_000_000


def connect(url: str) -> Database[dict[str, Any]]:
    """A URL, or `[host:port:]database` as Sacred's `-m` takes it."""
    if "://" not in url:
        host, _, name = url.rpartition(":")
        url = f"mongodb://{host or '127.0.0.1'}/{name}"
    client: MongoClient[dict[str, Any]] = MongoClient(
        url, serverSelectionTimeoutMS=3000, connectTimeoutMS=3000, socketTimeoutMS=20_000
    )
    return client.get_default_database("sacred")


def explain(error: Exception) -> str:
    """Never the error's own text: a malformed address can put the password there."""
    if isinstance(error, ConnectionFailure):
        return "MongoDB cannot be reached at the address given"
    if isinstance(error, OperationFailure):
        return f"MongoDB refused the request ({(error.details or {}).get('codeName', error.code)})"
    return f"MongoDB cannot be used: check its address ({type(error).__name__})"


def _output(path: Path) -> str:
    """The console output, less its middle if it is long."""
    with path.open("rb") as file:
        head = file.read(MAX_OUTPUT_BYTES // 10)
        skipped = path.stat().st_size - MAX_OUTPUT_BYTES
        if skipped > 0:
            file.seek(skipped, 1)
            head += b"\n[... cout.txt in the run folder has the rest ...]\n"
        return (head + file.read(MAX_OUTPUT_BYTES)).decode(errors="replace")


def _claim_id(database: Database[dict[str, Any]], record: RunRecord, document: dict[str, Any]) -> int:
    """The run's id in the database: its folder's number if that is free, else the next one."""
    runs = database.runs
    key = document["meta"]["key"]
    wanted = int(record.folder.name)
    while not (found := runs.find_one({"meta.key": key}, ["_id"])):
        runs.create_index("meta.key", unique=True, sparse=True)
        database.metrics.create_index(["run_id", "name"])
        with suppress(DuplicateKeyError):
            runs.insert_one(document | {"_id": wanted})
        newest = runs.find_one({"_id": {"$type": "number"}}, ["_id"], sort=[("_id", -1)])
        wanted = int(newest["_id"]) + 1 if newest else wanted
    return found["_id"]


def copy_run(database: Database[dict[str, Any]], folder: Path, sent: dict[Any, Any] | None = None) -> int:
    """Return the run's id in the database. `sent` remembers series that need not be sent again."""
    sent = {} if sent is None else sent
    record = RunRecord(folder)
    entry = record.run  # the checked and typed part of `run`
    run = record.read("run")
    info = record.read("info")
    document = run | {
        "format": "MongoObserver-0.7.0",
        "config": record.config,
        "info": info,
        "artifacts": [],  # they stay in the folder
        "captured_out": _output(folder / "cout.txt"),
        "experiment": run.get("experiment", {}) | {"sources": []},
        "meta": run["meta"] | {"key": f"{entry.host.hostname} {run['start_time']}", "folder": str(folder)},
        "start_time": entry.start_time,
        "heartbeat": entry.heartbeat or entry.start_time,
    }
    if entry.stop_time:
        document["stop_time"] = entry.stop_time
    run_id = _claim_id(database, record, document)

    stored = {metric["name"] for metric in database.metrics.find({"run_id": run_id}, ["name"])}
    for name, series in record.read("metrics").items():
        if name not in stored or sent.get(name) != series["steps"]:
            times = [datetime.fromisoformat(time) for time in series["timestamps"]]
            update = {"$set": series | {"timestamps": times}}
            database.metrics.update_one({"run_id": run_id, "name": name}, update, upsert=True)
            sent[name] = series["steps"]
    metrics = database.metrics.find({"run_id": run_id}, ["name"])
    info["metrics"] = [{"name": metric["name"], "id": str(metric["_id"])} for metric in metrics]
    database.runs.update_one({"_id": run_id}, {"$set": document})  # keeps Omniboard's tags and notes
    return run_id


def copy_runs(url: str, log_dir: Path) -> dict[str, int]:
    """Return each run's id in the database."""
    records = list_runs(log_dir)
    if not records:
        raise InputError(f"there are no runs in {log_dir}")
    ids = {}
    try:
        database = connect(url)
        for record in records:
            with skipping(record):
                ids[record.folder.name] = copy_run(database, record.folder)
                log.info("Run %s is run %d in MongoDB", record.folder.name, ids[record.folder.name])
    except (PyMongoError, ValueError) as error:
        raise InputError(explain(error)) from None
    if len(ids) < len(records):
        raise InputError(f"{len(records) - len(ids)} of {len(records)} runs are damaged and were not copied")
    return ids


class MongoMirror:
    """Copies a live run from a thread of its own. Nothing that happens there reaches the run."""

    def __init__(self, url: str, folder: Path) -> None:
        self.ending = threading.Event()
        self.has_warned = False
        self.is_complete = False
        self.thread = threading.Thread(target=self._work, args=(url, folder), daemon=True)
        self.thread.start()

    def _work(self, url: str, folder: Path) -> None:
        database = None
        is_last_copy = False
        sent: dict[Any, Any] = {}
        while not is_last_copy:
            is_last_copy = self.ending.is_set()
            try:
                if database is None:
                    database = connect(url)
                copy_run(database, folder, sent)
                self.is_complete = is_last_copy
            except Exception as error:
                sent.clear()
                self._warn(explain(error))
            self.ending.wait(SECONDS_BETWEEN_COPIES)

    def _warn(self, reason: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            log.warning(
                "%s. The run folder is complete; the mirror keeps trying, and `sync` copies the rest.", reason
            )

    def close(self) -> None:
        self.ending.set()
        self.thread.join(SECONDS_TO_FINISH)
        if not self.is_complete:
            self._warn("MongoDB did not answer in time")
