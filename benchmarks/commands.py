"""Wall time and peak memory of commands, start-up included, alone or interleaved with another checkout's."""

import argparse
import os
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from statistics import median

from benchmarks.common import ROOT, cpc, newest_run, step_times

JOBS = ("probe", "abx", "units", "extract", "first-step")


def time_job(job: str, root: Path, options: argparse.Namespace, cache: Path) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as scratch:
        words = [f"corpus={options.corpus}", f"log_dir={scratch}", f"data.cache_dir={cache}"]
        if job == "first-step":
            began = datetime.now(UTC).replace(tzinfo=None)
            peak = cpc("train", "paper", *words, "max_steps=1", root=root).peak_mb
            return (step_times(newest_run(Path(scratch)))[1] - began).total_seconds(), peak
        words += [f"phones={options.phones}"] * (job in JOBS[:3]) + [f"checkpoint={options.checkpoint}"]
        return cpc(job, *words, f"out={scratch}/out", root=root)[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=os.path.abspath)
    parser.add_argument("phones", type=os.path.abspath)
    parser.add_argument(
        "checkpoint", nargs="?", default="pretrained", help="pretrained, hf:NAME, or an absolute path"
    )
    parser.add_argument("--beside", type=Path, help="another checkout")
    parser.add_argument("--jobs", nargs="+", default=JOBS, help=f"of {JOBS}, and embed")
    parser.add_argument("--rounds", type=int, default=3, help="the first finds no baselines in the cache")
    options = parser.parse_args()
    roots = [ROOT, *filter(None, [options.beside])]
    with tempfile.TemporaryDirectory() as caches:
        for job in options.jobs:
            rounds = [
                [time_job(job, root, options, Path(caches, str(number))) for number, root in enumerate(roots)]
                for _ in range(options.rounds)
            ]
            for root, results in zip(roots, zip(*rounds, strict=True), strict=True):
                times = ", ".join(f"{seconds:.1f}" for seconds, _ in results)
                print(f"{job}, {root.name}: {times} s, {max(peak for _, peak in results):.0f} MB", flush=True)
            if options.beside:
                print(f"{job}: {median(theirs[0] / ours[0] for ours, theirs in rounds):.2f}x", flush=True)


if __name__ == "__main__":
    main()
