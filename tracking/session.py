"""What a tracked Sacred run is given: its folder, its provenance and the mirrors."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path

from cpc_speech.configs.keys import flatten
from cpc_speech.configs.schema import Config
from cpc_speech.tracking.console import Console
from cpc_speech.tracking.mirrors.comet import Comet, require_comet
from cpc_speech.tracking.observer import RunFolder, SacredTracker
from cpc_speech.tracking.provenance import git_state
from cpc_speech.tracking.records import EXPERIMENT, process_identity
from cpc_speech.tracking.sacred_compat import Run
from cpc_speech.tracking.tracker import Tracker, Trackers

log = logging.getLogger("cpc")

Opened = tuple[Path | None, Tracker]


def _events_folder(run: Path, name: str) -> Path:
    """TensorBoard calls a run by the path of its events, so that path ends in the run's own name."""
    events = run / "tensorboard"
    return events if name == EXPERIMENT else events / re.sub(r"[^\w .,=+-]|^\.", "_", name)[:60]


def record(
    run: Run,
    config: Config,
    parent: tuple[Path, int] | None,
    mongo: str | None,
    console: Console,
    after_run: ExitStack,
) -> Callable[[], AbstractContextManager[Opened]]:
    """Prepare a run that has not started. Once it has, the result opens its folder and trackers."""
    if config.comet:
        require_comet()
    observer = RunFolder(Path(config.log_dir))
    run.observers.append(observer)
    run.capture_mode = run.capture_mode or "no"  # the console keeps cout.txt, free of progress bars
    run.meta_info |= {"process": process_identity(), "git": git_state()}
    if parent:  # relative to the new folder, so that a log_dir can be moved whole
        parent_folder, parent_step = parent
        relative = os.path.relpath(parent_folder.resolve(), Path(config.log_dir, "new").resolve())
        run.meta_info["parent"] = {"id": parent_folder.name, "folder": relative, "step": parent_step}

    @contextmanager
    def opened() -> Iterator[Opened]:
        if run.unobserved:
            yield None, Tracker()
            return
        from cpc_speech.tracking.mirrors.tensorboard import TensorBoard

        folder = Path(observer.dir)
        settings = flatten(run.config)
        if str(run._id) != folder.name:  # the id must be what `checkpoint=` takes
            run._id = folder.name
        output = folder / "cout.txt"
        console.copy = output
        if run.capture_mode == "no":
            run.captured_out_filter = lambda _: output.read_text("utf-8")
        log.info("Run %s in %s", run._id, folder)
        # Out of the environment meanwhile, which other trackers and child processes can see.
        if variable := os.environ.pop("CPC_MONGO_URL", None):
            after_run.callback(os.environ.update, CPC_MONGO_URL=variable)
        if url := mongo or variable:
            from cpc_speech.tracking.mirrors.mongo import MongoMirror

            after_run.callback(MongoMirror(url, folder).close)
        trackers = [
            SacredTracker(run, folder),
            TensorBoard(_events_folder(folder, run.experiment_info["name"]), settings),
        ]
        if config.comet:
            trackers.append(Comet(f"{run.experiment_info['name']} {run._id}", settings))
        with closing(Trackers(trackers)) as tracker:
            yield folder, tracker

    return opened
