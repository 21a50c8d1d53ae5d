"""`sync`: copy the runs in `log_dir` to MongoDB. Safe to repeat."""

import logging
import os
from pathlib import Path

from pymongo.errors import PyMongoError

from cpc_speech.configs.schema import Config
from cpc_speech.model.errors import InputError
from cpc_speech.tracking.mongo import connect, copy_run, explain
from cpc_speech.tracking.records import list_runs

log = logging.getLogger("cpc")


def run(config: Config) -> None:
    if not (url := os.environ.get("CPC_MONGO_URL")):
        raise InputError("set the environment variable CPC_MONGO_URL, as in mongodb://127.0.0.1/sacred")
    if not (records := list_runs(Path(config.log_dir))):
        raise InputError(f"there are no runs in {config.log_dir}")
    damaged = 0
    try:
        database = connect(url)
        for record in records:
            try:
                log.info("Run %s is run %d in MongoDB", record.folder.name, copy_run(database, record.folder))
            except InputError as error:
                log.warning("Skipping run %s: %s", record.folder.name, error)
                damaged += 1
    except (PyMongoError, ValueError) as error:
        raise InputError(explain(error)) from None
    if damaged:
        raise InputError(f"{damaged} of {len(records)} runs are damaged and were not copied")
