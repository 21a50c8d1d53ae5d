"""The processes of one run under torchrun. With one process, every method is trivial."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from cpc_speech.model.errors import InputError
from cpc_speech.training.process.launch import own_place

Shared = TypeVar("Shared")
PATIENCE = timedelta(hours=6)  # the others wait while one rank decodes a corpus or validates


@contextmanager
def _together() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise InputError(f"another rank failed or cannot be reached: {str(error).splitlines()[0]}") from None


class Ranks:
    def __init__(self) -> None:
        self.size, self.rank, self.local_rank, _ = own_place()
        self.owns_world = self.size > 1 and not dist.is_initialized()
        if self.owns_world:
            dist.init_process_group("gloo", timeout=PATIENCE)
        # Everything but a GPU's gradients goes through gloo, so that agreeing never waits for a GPU.
        self.group: Any = dist.new_group(backend="gloo", timeout=PATIENCE) if self.size > 1 else None
        self.gpu_group: Any = None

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

    def _group_for(self, tensor: Tensor) -> Any:
        if tensor.is_cuda and not self.gpu_group:
            self.gpu_group = dist.new_group(backend="nccl", timeout=PATIENCE)
        return self.gpu_group if tensor.is_cuda else self.group

    def share_weights(self, module: nn.Module) -> None:
        """Copy rank 0's parameters and buffers to all ranks."""
        for tensor in module.state_dict().values() if self.size > 1 else []:
            shared = tensor.contiguous()
            with _together():
                dist.broadcast(shared, 0, self._group_for(shared))
            tensor.copy_(shared)

    def average_gradients(self, weights: list[nn.Parameter]) -> None:
        """In one exchange after the backward passes.

        So a rank that runs out of memory can redo its batch in pieces, and no CUDA graph communicates.
        """
        if self.size == 1:
            return
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
        joined = torch.cat([gradient.flatten() for gradient in gradients]).div_(self.size)
        with _together():
            dist.all_reduce(joined, group=self._group_for(joined))
        for gradient, mean in zip(gradients, joined.split([x.numel() for x in gradients]), strict=True):
            gradient.copy_(mean.view(gradient.shape))
