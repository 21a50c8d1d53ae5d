"""The Sacred experiment: it captures the checked config and owns the run folder."""

import contextlib
import io
import logging
import os
import re
import sys
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any

with warnings.catch_warnings(action="ignore"):  # Sacred still imports pkg_resources
    from sacred import SETTINGS, Experiment
    from sacred.run import Run

from cpc_speech.commands import ALWAYS, COMMANDS, Job
from cpc_speech.configs.resolve import fields, flatten
from cpc_speech.configs.schema import Config
from cpc_speech.tracking.console import console
from cpc_speech.tracking.observer import RunFolder
from cpc_speech.tracking.provenance import git_state
from cpc_speech.tracking.records import process_identity

log = logging.getLogger("cpc")

PACKAGES = ("sacred", "torch", "torchaudio", "numpy", "soundfile", "soxr")


def _experiment(name: str, config: Config, keys: set[str]) -> tuple[Experiment, dict[str, Any]]:
    """An experiment that holds the defaults, and the updates that turn them into `config`."""
    SETTINGS.DISCOVER_SOURCES = SETTINGS.DISCOVER_DEPENDENCIES = "none"
    SETTINGS.CAPTURE_MODE = "no"  # tracking/console.py keeps cout.txt, free of progress bars
    experiment = Experiment(name, save_git_info=False)
    experiment.logger = logging.Logger("sacred", logging.CRITICAL)  # type: ignore[assignment]
    defaults = Config().model_dump(include=keys)
    experiment.add_config(defaults)
    before = flatten(defaults)
    after = flatten(config.model_dump(include=keys))
    return experiment, {key: value for key, value in after.items() if value != before[key]}


def print_config(config: Config) -> None:
    experiment, updates = _experiment("cpc-speech", config, set(Config.model_fields))

    @experiment.pre_run_hook
    def add_help(_run: Run) -> None:
        _run.config_modifications.docs |= {key: field.description for key, field in fields().items()}

    with contextlib.redirect_stdout(io.StringIO()) as text:
        experiment.run("print_config", updates, options={"--force": True})
    print(text.getvalue() if sys.stdout.isatty() else re.sub(r"\x1b\[\d+m", "", text.getvalue()), end="")


def run_tracked(command: str, job: Job, name: str, comment: str | None) -> None:
    """Open a run folder and its mirrors, and do the job in it."""
    from cpc_speech.tracking.comet import Comet
    from cpc_speech.tracking.tensorboard import TensorBoard
    from cpc_speech.tracking.tracker import Mirror, Tracker

    config = job.config
    keys = {key.partition(".")[0] for key in (*ALWAYS, *COMMANDS[command].settings)}
    experiment, updates = _experiment(name, config, keys)
    for package in PACKAGES:
        experiment.add_package_dependency(package, version(package))
    observer = RunFolder(Path(config.log_dir))
    experiment.observers.append(observer)
    meta: dict[str, Any] = {"process": process_identity(), "git": git_state(), "comment": comment}
    if job.parent:  # relative to the new folder, so that a log_dir can be moved whole
        parent, step = job.parent
        relative = os.path.relpath(parent.resolve(), Path(config.log_dir, "new").resolve())
        meta["parent"] = {"id": parent.name, "folder": relative, "step": step}

    def main(_run: Run) -> float | None:
        folder = Path(observer.dir)
        console.copy = folder / "cout.txt"
        log.info("Run %s in %s", _run._id, folder)
        # Taken out of the environment, which other trackers and child processes can see.
        if url := os.environ.pop("CPC_MONGO_URL", None):
            from cpc_speech.tracking.mongo import MongoMirror

            after_sacred.callback(MongoMirror(url, folder).close)
        settings = flatten(config.model_dump(include=keys))
        mirrors: list[Mirror] = [TensorBoard(folder / "tensorboard", settings)]
        if config.comet:
            mirrors.append(Comet(f"{name} {_run._id}", settings))
        tracker = Tracker(folder, observer.curves, _run.info, mirrors)
        after_sacred.callback(tracker.mirror, "close")
        return job.work(tracker)

    main.__name__ = command
    experiment.command(main)
    with contextlib.ExitStack() as after_sacred:
        # The schema has checked the updates, so Sacred's looser check is not needed.
        experiment.run(command, updates, meta_info=meta, options={"--force": True})
