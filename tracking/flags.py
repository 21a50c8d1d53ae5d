"""Checks of Sacred's flags. Sacred itself applies them late, and answers a bad one with a traceback."""

import logging
import math
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cpc_speech.model.errors import InputError
from cpc_speech.tracking.provenance import git_state

CAPTURE_MODES = ("no", "sys", "fd")
OBSERVER_PACKAGES = {
    "--sql": ("sqlalchemy",),
    "--tiny_db": ("tinydb", "tinydb_serialization", "hashfs"),
    "--s3": ("boto3",),
}


def check_flags(options: dict[str, Any]) -> dict[str, Any]:
    """Refuse the flags that cannot work, and return those that Sacred is to apply."""
    if options.get("--queue") or options.get("--priority"):
        raise InputError(
            "-q and -P queue a run, but nothing here starts queued runs: "
            "write its settings with save_config, and start it later `with config.json`"
        )
    if options.get("--enforce_clean"):
        _check_clean()
    if options.get("--beat-interval"):
        _check_beat_interval(options["--beat-interval"])

    level = str(options.get("--loglevel") or logging.INFO)
    if not level.isdecimal() and level not in logging.getLevelNamesMapping():
        raise InputError(f"-l takes DEBUG, INFO, WARNING, ERROR, CRITICAL or a number, not {level}")
    capture = options.get("--capture")
    if capture and capture not in CAPTURE_MODES:
        raise InputError(f"-C takes one of {', '.join(CAPTURE_MODES)}, not {capture}")
    bucket = options.get("--s3")
    if bucket and not re.match(r"s3://[^/]+/", bucket):
        raise InputError(f"-S takes s3://BUCKET/FOLDER, not {bucket}")
    for flag, packages in OBSERVER_PACKAGES.items():
        if options.get(flag) and not all(find_spec(package) for package in packages):
            raise InputError(f"{flag} needs more packages: pip install {' '.join(packages)}")

    # Sacred's own check of -e reads its git record, which is off.
    return options | {"--enforce_clean": False}


def check_run_id(run_id: Any, log_dir: Path) -> None:
    """The value of -i names the run's folder."""
    if not re.fullmatch(r"[1-9][0-9]*", str(run_id)):
        raise InputError(f"-i takes a whole number from 1, not {run_id}")
    if (log_dir / str(run_id)).exists():
        raise InputError(f"-i {run_id}: {log_dir} already has a run with that id")


def _check_clean() -> None:
    state = git_state()
    if state is None:
        raise InputError("-e needs the code to be in a git checkout")
    if state["dirty"]:
        raise InputError("-e refuses to run, since the checkout has uncommitted changes")


def _check_beat_interval(word: Any) -> None:
    """Metrics are written at heartbeats, so a run without them would record none."""
    try:
        seconds = float(word)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise InputError(f"-b takes a number of seconds above 0, not {word}")
