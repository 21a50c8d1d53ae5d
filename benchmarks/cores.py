"""One run on all cores, beside separate one-thread runs on one core each, in windows a second."""

import argparse
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks.common import ROOT, cpc, newest_run, read_json
from cpc_speech.data.system.parallel import cores


def rates_by_stage(command: str, words: list[str], root: Path) -> dict[int, float]:
    """The median over each stage's logged intervals."""
    with tempfile.TemporaryDirectory() as logs:
        cpc(command, *words, "validation.figures=false", "log_every=10", f"log_dir={logs}", root=root)
        metrics = read_json(newest_run(Path(logs)) / "metrics.json")
    stages = (metrics.get("optim.stage") or metrics["optim.phase"])["values"]  # the latter in release 0.2.0
    rates: dict[int, list[float]] = {}
    for stage, rate in zip(stages, metrics["speed.examples_per_second"]["values"], strict=True):
        rates.setdefault(int(stage), []).append(rate)
    return {stage: median(found) for stage, found in rates.items()}


def side_by_side(processes: int, options: argparse.Namespace, root: Path = ROOT) -> dict[int, float]:
    """The sum over the processes, which share the cores."""
    os.environ["OMP_NUM_THREADS"] = str(cores() // processes)
    with ThreadPoolExecutor(processes) as pool:
        runs = list(
            pool.map(lambda _: rates_by_stage(options.command, options.words, root), range(processes))
        )
    return {stage: sum(run[stage] for run in runs) for stage in runs[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["train", "finetune"])
    parser.add_argument("words", nargs="+", help="settings, with max_steps")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--checkout", type=Path, help="also run another release on all cores")
    options = parser.parse_args()
    rounds = []
    for _ in range(options.rounds):
        rounds.append((side_by_side(1, options), side_by_side(cores(), options)))
        if options.checkout:
            print(options.checkout.name, side_by_side(1, options, options.checkout))
    for stage in rounds[0][0]:
        together = median(one[stage] for one, _ in rounds)
        apart = median(separate[stage] for _, separate in rounds)
        ratio = median(one[stage] / separate[stage] for one, separate in rounds)
        print(f"stage {stage}: one run {together:.0f}, separate runs {apart:.0f}, ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
