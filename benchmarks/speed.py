"""Training speed through the command line, beside the plain model at equal precision, in interleaved runs.

Ours is wall time between logged steps, so it includes loading, logging and checkpoints. The plain
model's is the step alone, eager and compiled. Each recipe and precision is first checked against the oracle.
"""

import argparse
import itertools
import shlex
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.common import ROOT, cpc, measure, newest_run, step_times
from cpc_speech.training.configuration import load_config

# The largest relative errors that `oracle.errors` may give. A GPU's fp32 convolutions use TF32.
TOLERANCES = {"fp32": (1e-3, 5e-2, 0.01), "bf16": (1e-2, 0.25, 0.03), "fp16": (2e-3, 0.1, 0.01)}


class Timing(NamedTuple):
    seconds_per_step: float
    peak_mb: float


def check_against_oracle(recipes: list[str], device: str, precisions: list[str]) -> None:
    from benchmarks.oracle import errors
    from cpc_speech.training.process.hardware import choose_hardware

    for recipe, precision in itertools.product(recipes, precisions):
        hardware = choose_hardware(device, precision)
        found = errors(load_config(*recipe.split()), hardware, batch=2)
        print(f"{recipe} on {hardware.describe()}: loss error {found[0]:.1e}, gradient error {found[1]:.1e}")
        if not all(error < limit for error, limit in zip(found, TOLERANCES[hardware.precision], strict=True)):
            raise SystemExit("that is beyond the tolerance")


def time_ours(words: list[str], steps: int, root: Path = ROOT) -> Timing:
    brief = [
        f"max_steps={steps}",
        f"log_every={steps // 4}",
        "validation.figures=false",
        "validation.windows=16",
    ]
    with tempfile.TemporaryDirectory() as logs:
        peak = cpc("train", *words, f"log_dir={logs}", *brief, root=root).peak_mb
        times = step_times(newest_run(Path(logs)))
    first = sorted(times)[1]  # the first interval holds the warm-up
    last = max(times)
    return Timing((times[last] - times[first]).total_seconds() / (last - first), peak)


def time_baseline(command: list[str]) -> Timing:
    finished = measure(*command)
    return Timing(float(finished.output.split()[-1]), finished.peak_mb)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="settings for our side, such as corpus=...")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument(
        "--recipes",
        nargs="+",
        default=["paper", "modified", "streaming"],
        help="each may have settings after it",
    )
    parser.add_argument("--precisions", nargs="+", help="default: fp32 and bf16, and on a GPU fp16 too")
    parser.add_argument("--batch-sizes", nargs="+", type=int, help="default: 8, and on a GPU 64 too")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="of each of our runs; default: 20, or 800 on a GPU")
    parser.add_argument(
        "--beside",
        action="append",
        default=[],
        help="another baseline: a command that prints seconds per step, given {batch} and {precision}",
    )
    parser.add_argument("--checkout", type=Path, help="another baseline: the same run of another release")
    parser.add_argument("--no-plain", action="store_true", help="time only the other baselines")
    parser.add_argument("--no-check", action="store_true", help="skip the oracle")
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    options.precisions = options.precisions or (["fp32", "bf16", "fp16"] if on_gpu else ["fp32", "bf16"])
    options.batch_sizes = options.batch_sizes or ([8, 64] if on_gpu else [8])
    options.steps = options.steps or (800 if on_gpu else 20)
    return options


def has_plain_model(recipe: str) -> bool:
    return load_config(*recipe.split()).stages == ["cpc"]


def make_timers(
    recipe: str, batch: int, precision: str, options: argparse.Namespace
) -> dict[str, Callable[[], Timing]]:
    words = [*recipe.split(), f"batch_size={batch}", f"device={options.device}", f"precision={precision}"]
    timers = {"ours": partial(time_ours, words + options.words, options.steps)}
    if has_plain_model(recipe) and not options.no_plain:
        steps = 50 if options.device == "cuda" else 8
        plain = [sys.executable, "-m", "benchmarks.plain", *words, f"max_steps={steps}"]
        timers["plain, eager"] = partial(time_baseline, plain)
        timers["plain, compiled"] = partial(time_baseline, [*plain, "--compiled"])
    for template in options.beside:
        command = shlex.split(template.format(batch=batch, precision=precision))
        timers[template] = partial(time_baseline, command)
    if options.checkout:
        timers[options.checkout.name] = partial(timers["ours"], options.checkout)
    return timers


def report(rounds: list[dict[str, Timing]]) -> None:
    """Each contender's time, and its ratio to ours in the same round: the median, then the range."""
    for name in rounds[0]:
        seconds = median(timings[name].seconds_per_step for timings in rounds)
        peak = max(timings[name].peak_mb for timings in rounds)
        ratios = [timings[name].seconds_per_step / timings["ours"].seconds_per_step for timings in rounds]
        spread = f"{median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
        print(f"  {1000 * seconds:8.2f} ms {peak:6.0f} MB  {spread}  {name}", flush=True)


def main() -> None:
    options = parse_options()
    if not options.no_check:
        # In a process of its own: a child's peak memory starts from its parent's.
        recipes = [recipe for recipe in options.recipes if has_plain_model(recipe)]
        call = f"check_against_oracle({recipes}, {options.device!r}, {options.precisions})"
        print(measure(sys.executable, "-c", f"from benchmarks.speed import *; {call}").output)

    for recipe, batch, precision in itertools.product(
        options.recipes, options.batch_sizes, options.precisions
    ):
        timers = make_timers(recipe, batch, precision, options)
        rounds = [{name: timer() for name, timer in timers.items()} for _ in range(options.rounds)]
        print(f"{recipe}, batch {batch}, {precision}")
        report(rounds)


if __name__ == "__main__":
    main()
