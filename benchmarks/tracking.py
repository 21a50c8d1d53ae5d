"""What tracking costs early and late in a run, and how fast `runs` lists many."""

import argparse
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.common import cpc, read_json, step_times
from cpc_speech.configs.schema import Config, Limits
from cpc_speech.data.augment import Augmenter
from cpc_speech.model.cpc import Learner
from cpc_speech.tracking.observer import RunFolder
from cpc_speech.tracking.tensorboard import TensorBoard
from cpc_speech.tracking.tracker import Tracker
from cpc_speech.training.hardware import choose_hardware
from cpc_speech.training.monitor import Monitor
from cpc_speech.training.schedule import Budget, Progress
from cpc_speech.training.stepper import Stepper

STEPS, LOG_EVERY, HEARTBEAT_SECONDS, RUNS = 1000, 20, 10, 1000


def tracking_seconds(folder: Path, names: list[str], first: int, seconds_per_step: float) -> float:
    """The processor time, in all threads, of tracking STEPS steps after `first` earlier ones."""
    config, observer = Config(), RunFolder(folder)
    observer.dir = str(folder)
    figures = dict.fromkeys(names, 1 / 3)
    for step in range(LOG_EVERY, first + 1, LOG_EVERY):
        observer.curves.add(step, figures)
    tracker = Tracker(folder, observer.curves, {}, [TensorBoard(folder, {})])
    stepper = Stepper(
        Learner(config.model, config.loss), Augmenter(config.augment), config.optim, choose_hardware("cpu"), 0
    )
    monitor = Monitor(stepper, argparse.Namespace(settings=config.validation), tracker, 1, None, {})
    budget, beats = Budget(Limits(), 10**9, 1), round(HEARTBEAT_SECONDS / seconds_per_step)

    began = time.process_time()
    for step in range(first + 1, first + STEPS + 1):
        monitor.advance(Progress(step), 1)
        if step % LOG_EVERY == 0:
            monitor.log(Progress(step), budget, figures, dict.fromkeys(range(step - LOG_EVERY, step), 1 / 3))
        if (step - first) % beats == 1:  # as often as an epoch of a two-hour corpus ends
            observer.log_metrics({}, {})
            monitor.histograms(Progress(step))
    tracker.mirror("close")
    return time.process_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="settings, such as corpus=...")
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "logs", "1")
        cpc(
            "train",
            "max_steps=220",
            "validation.figures=false",
            f"log_dir={run.parent}",
            *parser.parse_args().words,
        )
        times = step_times(run)
        step = (times[220] - times[20]).total_seconds() / 200
        names = [name for name, series in read_json(run / "metrics.json").items() if len(series["steps"]) > 2]
        costs = {1000: [], 1_000_000: []}
        for _ in range(3):
            for first, found in costs.items():
                found.append(tracking_seconds(Path(tempfile.mkdtemp(dir=scratch)), names, first, step))
        for first, found in costs.items():
            print(f"After step {first:,}: {median(found) / STEPS / step:.2%} of a {1000 * step:.0f} ms step")

        for number in range(2, RUNS + 1):
            shutil.copytree(
                run,
                run.with_name(str(number)),
                ignore=lambda _, files: [f for f in files if not f.endswith(".json")],
            )
        seconds = median(cpc("runs", f"log_dir={run.parent}").seconds for _ in range(3))
        print(f"`runs` on {RUNS:,} runs: {seconds:.2f} s")


if __name__ == "__main__":
    main()
