"""`batch_size=auto`: the largest batch that fits on the GPU."""

import copy
from collections.abc import Callable

import torch

from cpc_speech.data.batches.augment import Augmenter
from cpc_speech.data.batches.loader import WindowReader
from cpc_speech.data.batches.plan import Windows
from cpc_speech.model.errors import InputError
from cpc_speech.model.objectives.base import Inputs, Objective
from cpc_speech.training.process.hardware import Hardware
from cpc_speech.training.process.ranks import Ranks
from cpc_speech.training.stages import Stage
from cpc_speech.training.step.stepper import Stepper, as_columns, is_out_of_memory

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


def _find_batch_size(stepper: Stepper, window: Inputs, wanted: int) -> int:
    """For batches of windows like this one."""
    device = stepper.hardware.device

    def fits(size: int) -> bool:
        torch.cuda.empty_cache()
        try:
            batch = window.rows(torch.zeros(size, dtype=torch.long)).to(device)
            stepper.backward(torch.ones((), device=device), *as_columns(batch))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    largest = largest_that_fits(fits, int(wanted / HEADROOM) + 1)
    torch.cuda.empty_cache()
    return max(1, min(wanted, int(largest * HEADROOM)))


def find_batch_sizes(
    stage: Stage,
    objective: Objective,
    reader: WindowReader,
    augment: Augmenter,
    hardware: Hardware,
    ranks: Ranks,
) -> dict[int, int]:
    """For each length bucket, the stage's batch size, or with `auto` what fits on every rank."""
    windows = stage.shape.windows_per_bucket(reader.length)
    if given := {samples: size for samples in windows if (size := stage.batch_size_for(samples))}:
        return given
    check_measurable(hardware)
    optim = stage.optim.model_copy(update={"cuda_graphs": False})
    stepper = Stepper(copy.deepcopy(objective), augment, optim, hardware, seed=0)
    longest = reader.length.argmax(0, keepdims=True)
    found = {}
    for samples, count in windows.items():
        window = reader[Windows(longest, offsets=0 * longest, speakers=0 * longest, samples=samples)].batch
        stepper.step(0, {0: window}, 0.0)  # the optimiser's state takes memory too
        found[samples] = _find_batch_size(stepper, window, min(count, LARGEST))
    everyone = ranks.gather(found)
    return {samples: min(theirs[samples] for theirs in everyone) for samples in found}


def check_measurable(hardware: Hardware) -> None:
    if hardware.device.type != "cuda":
        raise InputError("batch_size=auto measures a CUDA device's memory: give a number here")
