"""How long a caller waits: for help, for one short clip's features, and for a stream's chunks."""

import sys
from statistics import median
from timeit import repeat

import numpy as np

from benchmarks.common import cpc, measure
from cpc_speech.api import CPC, load_config, load_model
from cpc_speech.model.settings import SAMPLE_RATE

CHUNK = SAMPLE_RATE // 10


def main() -> None:
    print(f"--help: {median(measure(sys.executable, 'main.py', '--help').seconds for _ in range(5)):.2f} s")
    print(f"a misspelt key: {median(cpc('train', 'sed=1', check=False).seconds for _ in range(5)):.2f} s")
    random = np.random.default_rng(0)
    models = {name: CPC(load_config(name).model).eval() for name in ("streaming", "modified", "paper")}
    for name, model in {"pretrained": load_model("pretrained"), **models}.items():
        # Each of a new length, as real ones are.
        clips = iter([random.standard_normal(SAMPLE_RATE + 320 * n, np.float32) for n in range(-10, 11)])
        seconds = median(repeat(lambda m=model, c=clips: m.features(next(c)), number=1, repeat=21))
        print(f"{name}, features of one second: {1000 * seconds:.1f} ms")
        if model.streams:
            stream, chunk = model.stream(), random.standard_normal(CHUNK, np.float32)
            seconds = median(repeat(lambda s=stream, c=chunk: s.push(c), number=1, repeat=200))
            print(f"{name}, streaming 100 ms chunks: {CHUNK / SAMPLE_RATE / seconds:.0f}x real time")


if __name__ == "__main__":
    main()
