"""What each hand-written fast path gains: the time of a job without it, over that with it."""

import argparse
import itertools
from collections.abc import Callable
from contextlib import nullcontext
from statistics import median
from timeit import timeit
from unittest import mock

import torch

from cpc_speech.api import CPC, Contrastive, keep_freed_memory, load_model
from cpc_speech.data.batches.augment import Augmenter
from cpc_speech.model.layers import convolution, dropout, winograd
from cpc_speech.model.objectives.base import Inputs
from cpc_speech.training.configuration import load_config
from cpc_speech.training.process.hardware import Hardware, choose_hardware
from cpc_speech.training.step.stepper import Stepper


def stock_convolution(x, weight, bias):
    stride = weight.shape[1] // 2
    return convolution.convolve(x.relu(), weight, bias, stride, (stride + 1) // 2)


def training_step(words: str, hardware: Hardware) -> Callable[[], object]:
    config = load_config(*words.split())
    size, window = config.batch_size, config.data.window
    batch = Inputs(torch.randn(size, window), torch.full((size,), window), torch.zeros(size))
    objective = Contrastive(CPC(config.model), config.loss)
    stepper = Stepper(objective, Augmenter(config.augment), config.optim, hardware, 0)
    return lambda: stepper.step(0, {0: batch}, 0.0)


def short_clips(checkpoint: str, hardware: Hardware) -> Callable[[], object]:
    """Each of a new length, as real ones are."""
    model, lengths = load_model(checkpoint), itertools.count(8000, 320)
    return lambda: [model.features(torch.randn(next(lengths))) for _ in range(10)]


def streamed_chunks(recipe: str, hardware: Hardware) -> Callable[[], object]:
    stream = CPC(load_config(recipe).model).eval().stream()
    return lambda: [stream.push(torch.randn(1600)) for _ in range(20)]


no_products = {"short inputs as one product": mock.patch.object(convolution, "FEW_MULTIPLICATIONS", 0)}
WITHOUT = {
    (training_step, "paper"): {
        "Winograd products": mock.patch.object(winograd.ReluConv, "apply", stock_convolution),
    },
    (training_step, "modified"): {
        "own dropout masks": mock.patch.object(
            dropout, "_mask", lambda x, p: torch.empty_like(x).bernoulli_(1 - p)
        ),
    },
    (short_clips, "pretrained"): no_products,
    (streamed_chunks, "paper"): no_products,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="auto", help="of training")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    keep_freed_memory()
    hardware = choose_hardware("cpu", options.precision)
    print(hardware.describe())
    for (prepare, words), patches in WITHOUT.items():
        job, times = prepare(words, hardware), {name: [] for name in ("all", *patches)}
        for _ in range(1 + options.rounds):
            for name, seconds in times.items():
                with patches.get(name, nullcontext()):
                    seconds.append(timeit(job, number=1))
        whole = times.pop("all")[1:]
        print(f"{prepare.__name__}, {words}: {1000 * median(whole):.0f} ms")
        for name, seconds in times.items():
            print(
                f"  {name}: {median(a / b for a, b in zip(seconds[1:], whole, strict=True)):.2f}x", flush=True
            )


if __name__ == "__main__":
    main()
