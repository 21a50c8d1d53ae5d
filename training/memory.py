"""`batch_size=auto`: the largest batch that fits on the GPU."""

import copy
from collections.abc import Callable

import torch

from cpc_speech.configs.schema import OptimSettings
from cpc_speech.data.augment import Augmenter
from cpc_speech.data.loader import Batch
from cpc_speech.model.errors import InputError
from cpc_speech.model.objectives.base import Objective
from cpc_speech.training.hardware import Hardware
from cpc_speech.training.ranks import Ranks
from cpc_speech.training.stepper import Stepper, is_out_of_memory

HEADROOM = 0.8  # for validation, communication and fragmentation
LARGEST = 4096


def largest_that_fits(fits: Callable[[int], bool], limit: int) -> int:
    """Double, then bisect to within a sixteenth. Returns 0 if nothing fits."""
    low, high = 0, 1
    while low < limit and fits(high):
        low, high = high, min(2 * high, limit)
    while high - low > max(1, low // 16):
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def _find_batch_size(
    objective: Objective, augment: Augmenter, hardware: Hardware, samples: int, windows: int
) -> int:
    """For windows of `samples`, of which an epoch has `windows`. Tries on a copy of the weights."""
    if hardware.device.type != "cuda":
        raise InputError("batch_size=auto measures a CUDA device's memory: give a number here")
    stepper = Stepper(
        copy.deepcopy(objective).to(hardware.device), augment, OptimSettings(), hardware, seed=0
    )

    def batch(size: int) -> Batch:
        speakers = torch.zeros(size, dtype=torch.long, device=hardware.device)
        return Batch(torch.randn(size, samples, device=hardware.device), speakers + samples, speakers, {})

    def fits(size: int) -> bool:
        torch.cuda.empty_cache()
        try:
            stepper.backward(torch.ones((), device=hardware.device), *batch(size)[:3])
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    stepper.step(0, {0: batch(1)}, 0.0)  # the optimiser's state takes memory too
    wanted = min(windows, LARGEST)
    largest = largest_that_fits(fits, int(wanted / HEADROOM) + 1)
    torch.cuda.empty_cache()
    return max(1, min(wanted, int(largest * HEADROOM)))


def find_batch_sizes(
    wanted: int | str,
    objective: Objective,
    augment: Augmenter,
    hardware: Hardware,
    windows: dict[int, int],
    ranks: Ranks,
) -> dict[int, int]:
    """For each length bucket in `windows`, the wanted size, or what fits on every rank."""
    if isinstance(wanted, int):
        return dict.fromkeys(windows, wanted)
    found = {
        size: _find_batch_size(objective, augment, hardware, size, count) for size, count in windows.items()
    }
    everyone = ranks.gather(found)
    return {size: min(theirs[size] for theirs in everyone) for size in found}
