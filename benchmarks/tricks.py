"""What each hand-written fast path gains: the time of a training step without it, over that with it."""

import argparse
import time
from contextlib import nullcontext
from statistics import median
from unittest import mock

import torch
from torch.nn import functional as F

from cpc_speech.api import CPC, Contrastive, keep_freed_memory, load_config
from cpc_speech.data.augment import Augmenter
from cpc_speech.data.loader import Batch
from cpc_speech.model.layers import context, convolution, dropout, predictors, winograd
from cpc_speech.training.hardware import choose_hardware
from cpc_speech.training.stepper import Stepper

Conv = convolution.StridedConv


def stock_convolution(x, weight, bias):
    stride = weight.shape[1] // 2
    image, kernel = (y[:, None].permute(0, 3, 1, 2) for y in (x.relu(), weight))
    return F.conv2d(image, kernel, bias, (1, stride), (0, (stride + 1) // 2))[:, :, 0].mT


WITHOUT = {
    "paper": {
        "Winograd products": mock.patch.object(winograd.ReluConv, "apply", stock_convolution),
        "channels first in fp32": mock.patch.object(convolution, "get_cpu_capability", lambda: "AVX2"),
        "first layer as one product": mock.patch.object(Conv, "_side_by_side", Conv._channels_first),
        "own GRU backward": mock.patch.object(context.GRU, "forward", context.Recurrent.forward),
    },
    "modified": {
        "own dropout masks": mock.patch.object(
            dropout, "_mask", lambda x, p: torch.empty_like(x).bernoulli_(1 - p)
        ),
        "dropout fused into its product": mock.patch.object(
            predictors.DroppedReluProduct, "apply", lambda x, weight, p: dropout.dropout(x.relu(), p) @ weight
        ),
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--recipes", nargs="+", default=list(WITHOUT))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    keep_freed_memory()
    hardware = choose_hardware("cpu", options.precision)
    batch = Batch(torch.randn(8, 20480), torch.full((8,), 20480), torch.zeros(8), {})
    for recipe in options.recipes:
        config, patches = load_config(recipe), {"all": nullcontext(), **WITHOUT[recipe]}
        stepper = Stepper(
            Contrastive(CPC(config.model), config.loss), Augmenter(config.augment), config.optim, hardware, 0
        )
        times = {name: [] for name in patches}
        for _ in range(1 + options.rounds):
            for name, patch in patches.items():
                with patch:
                    began = time.perf_counter()
                    stepper.step(0, {0: batch}, 0.0)
                    times[name].append(time.perf_counter() - began)
        whole = times.pop("all")[1:]
        print(f"{recipe} on {hardware.describe()}: {1000 * median(whole):.0f} ms")
        for name, seconds in times.items():
            print(
                f"  {name}: {median(a / b for a, b in zip(seconds[1:], whole, strict=True)):.2f}x", flush=True
            )


if __name__ == "__main__":
    main()
