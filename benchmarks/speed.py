"""Training speed through the command line, as a ratio to the plain model, in interleaved runs.

Ours is wall time between logged steps, so it includes loading, logging and checkpoints. The plain
model's is the step alone. Each recipe and precision is first checked against the oracle.
"""

import argparse
import itertools
import shlex
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.common import cpc, measure, newest_run, step_times
from cpc_speech.configs.resolve import recipe as recipe_settings

# The largest relative errors that `oracle.errors` may give. A GPU's fp32 convolutions use TF32.
TOLERANCES = {"fp32": (1e-3, 5e-2, 0.01), "bf16": (1e-2, 0.25, 0.03), "fp16": (2e-3, 0.1, 0.01)}


def check_against_oracle(recipes: list[str], device: str, precisions: list[str]) -> None:
    from benchmarks.oracle import errors
    from cpc_speech.configs.resolve import check, read_words
    from cpc_speech.training.hardware import choose_hardware

    for recipe, precision in itertools.product(recipes, precisions):
        hardware = choose_hardware(device, precision)
        found = errors(check(read_words([recipe])), hardware, batch=2)
        print(f"{recipe} on {hardware.describe()}: loss error {found[0]:.1e}, gradient error {found[1]:.1e}")
        if not all(error < limit for error, limit in zip(found, TOLERANCES[hardware.precision], strict=True)):
            raise SystemExit("that is beyond the tolerance")


def time_ours(words: list[str], steps: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as logs:
        peak = cpc(
            "train", f"log_dir={logs}", f"max_steps={steps}", "validation.figures=false", *words
        ).peak_mb
        times = step_times(newest_run(Path(logs)))
    first, last = sorted(times)[1], max(times)  # the first interval holds the warm-up
    return (times[last] - times[first]).total_seconds() / (last - first), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="settings for our side, such as corpus=...")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--recipes", nargs="+", default=["paper", "modified", "streaming"])
    parser.add_argument("--precisions", nargs="+", help="default: auto on a CPU, all three on a GPU")
    parser.add_argument("--batch-sizes", nargs="+", type=int, help="default: 8, and on a GPU 64 too")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="of each of our runs; default: 60, or 800 on a GPU")
    parser.add_argument(
        "--beside",
        action="append",
        default=[],
        help="another baseline: a command with {recipe} and {batch} that prints seconds per step",
    )
    parser.add_argument("--no-plain", action="store_true", help="time only the baselines of --beside")
    parser.add_argument("--no-check", action="store_true", help="skip the oracle")
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    precisions = options.precisions or (["fp32", "bf16", "fp16"] if on_gpu else ["auto"])
    with_plain = [name for name in options.recipes if not recipe_settings(name)["model.student_layers"]]
    if not options.no_check:
        # In a process of its own: a child's peak memory starts from its parent's.
        call = f"check_against_oracle({with_plain}, {options.device!r}, {precisions})"
        print(measure(sys.executable, "-c", f"from benchmarks.speed import *; {call}").output)

    for recipe, batch in itertools.product(
        options.recipes, options.batch_sizes or ([8, 64] if on_gpu else [8])
    ):
        words = [recipe, f"batch_size={batch}", f"device={options.device}"]
        baselines = {
            "plain": [sys.executable, "-m", "benchmarks.plain", *words, f"max_steps={50 if on_gpu else 4}"]
        }
        if options.no_plain or recipe not in with_plain:
            baselines.clear()
        baselines |= {text: shlex.split(text.format(recipe=recipe, batch=batch)) for text in options.beside}
        runs = {name: [] for name in [*baselines, *precisions]}
        for _ in range(options.rounds):
            for name, command in baselines.items():
                finished = measure(*command)
                runs[name].append((float(finished.output.split()[-1]), finished.peak_mb))
            for precision in precisions:
                steps = options.steps or (800 if on_gpu else 60)
                runs[precision].append(time_ours([*words, f"precision={precision}", *options.words], steps))

        print(f"{recipe}, batch {batch}")
        for name, results in runs.items():
            seconds, peaks = zip(*results, strict=True)
            ratios = [[b / a for a, (b, _) in zip(seconds, runs[base], strict=True)] for base in baselines]
            faster = ", ".join(f"{median(r):.2f}x ({min(r):.2f}-{max(r):.2f})" for r in ratios)
            cost = f"{1000 * median(seconds):8.2f} ms {max(peaks):6.0f} MB"
            print(f"  {cost}  {name}  {faster if name in precisions else ''}", flush=True)


if __name__ == "__main__":
    main()
