"""What tracking costs early and late in a run, and how fast `runs` lists many."""

import argparse
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.common import cpc, read_json, step_times
from cpc_speech.tracking.mirrors.tensorboard import TensorBoard
from cpc_speech.tracking.observer import RunFolder
from cpc_speech.training.configuration import load_config
from cpc_speech.training.loop.monitor import Monitor
from cpc_speech.training.train import Training

STEPS, LOG_EVERY, HEARTBEAT_SECONDS, RUNS = 1000, 20, 10, 1000


def tracking_seconds(folder: Path, names: list[str], first: int, seconds_per_step: float) -> float:
    """The processor time, in all threads, of tracking STEPS steps after `first` earlier ones."""
    training, observer, board = Training(load_config(), None), RunFolder(folder), TensorBoard(folder, {})
    observer.dir, state, metrics = str(folder), training.state, dict.fromkeys(names, 1 / 3)
    for step in range(LOG_EVERY, first + 1, LOG_EVERY):
        for curves in (observer.curves, state.curves):
            curves.add(step, metrics)
    stages = training.trainer.setup.plan.stages
    monitor = Monitor(state, stages, training.config.validation, board, folder=None, keep=None, processes=1)
    monitor.begin_stage(training.trainer.running)
    beats = round(HEARTBEAT_SECONDS / seconds_per_step)

    began = time.process_time()
    for step in range(first + 1, first + STEPS + 1):
        state.progress.step = step
        monitor.display.advance(step, 1)
        if step % LOG_EVERY == 0:
            monitor.log(metrics, dict.fromkeys(range(step - LOG_EVERY, step), 1 / 3))
            observer.curves.add(step, metrics)
        if (step - first) % beats == 1:  # as often as an epoch of a two-hour corpus ends
            observer.save_json(observer.curves.to_json(), "metrics.json")
            monitor.histograms()
    board.close()
    return time.process_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="settings, such as corpus=...")
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "logs", "1")
        cpc(
            "train",
            "max_steps=220",
            "stages=cpc",  # whose histograms are the ones that are timed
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
