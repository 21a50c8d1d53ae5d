"""The processes of one run under torchrun. With one process, every method is trivial."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from cpc_speech.model.errors import InputError
from cpc_speech.training.launch import own_place

Shared = TypeVar("Shared")
PATIENCE = timedelta(hours=6)  # the others wait while one rank decodes a corpus or validates


@contextmanager
def _together() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise InputError(f"another rank failed or cannot be reached: {str(error).splitlines()[0]}") from None


class _TouchEveryWeight(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self) -> Tensor:
        return (
            0
            * torch.stack(
                [weight.view(-1)[0] for weight in self.module.parameters() if weight.requires_grad]
            ).sum()
        )


class Ranks:
    def __init__(self) -> None:
        self.size, self.rank, self.local_rank, _ = own_place()
        self.owns_world = self.size > 1 and not dist.is_initialized()
        if self.owns_world:
            dist.init_process_group("gloo", timeout=PATIENCE)
        # Everything but a GPU's gradients goes through gloo, so that agreeing never waits for a GPU.
        self.group: Any = dist.new_group(backend="gloo", timeout=PATIENCE) if self.size > 1 else None

    def disconnect(self) -> None:
        self.gather(None)
        if self.owns_world:
            dist.destroy_process_group()

    def gather(self, value: Shared) -> list[Shared]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with _together():
            dist.all_gather_object(values, value, self.group)
        return values

    def share(self, value: Shared) -> Shared:
        """Rank 0's value."""
        box = [value]
        if self.size > 1:
            with _together():
                dist.broadcast_object_list(box, 0, self.group)
        return box[0]

    def agree(self, *numbers: float) -> list[float]:
        """The largest of each number over the ranks."""
        if self.size == 1:
            return list(numbers)
        largest = torch.tensor(numbers, dtype=torch.float64)
        with _together():
            dist.all_reduce(largest, dist.ReduceOp.MAX, self.group)
        return largest.tolist()

    @contextmanager
    def one_per_node_first(self) -> Iterator[None]:
        """Let one process fill a cache that the others then find."""
        if self.local_rank:
            self.gather(None)
        yield
        if not self.local_rank:
            self.gather(None)

    def gradient_averager(self, module: nn.Module) -> Callable[[], None]:
        """Copy rank 0's weights to all ranks, and return a call that averages their gradients.

        DDP reduces during an empty backward pass after the real ones. So a rank that runs out
        of memory can redo its batch in pieces, and a CUDA graph holds no communication.
        """
        if self.size == 1:
            return lambda: None
        group = (
            dist.new_group(backend="nccl", timeout=PATIENCE)
            if next(module.parameters()).is_cuda
            else self.group
        )
        wrapper = DistributedDataParallel(
            _TouchEveryWeight(module), process_group=group, broadcast_buffers=False
        )

        def average() -> None:
            unused = [weight for weight in module.parameters() if weight.grad is None]
            with _together():
                wrapper().backward()
            for weight in unused:  # or the optimiser would decay them
                weight.grad = None

        return average
