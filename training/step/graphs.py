"""CUDA graphs: a step is hundreds of small kernels, and launching them costs more than running them."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Named = dict[str, Tensor]
EAGER_CALLS = 2  # before a capture, so that lazy set-up is over


class Graphs:
    """Calls a function of tensors, and replays its kernels once it has seen those shapes."""

    def __init__(self, device: torch.device, enabled: bool) -> None:
        self.device = device
        self.enabled = enabled and device.type == "cuda"
        self.calls: Counter[Any] = Counter()
        self.captured: dict[Any, tuple[torch.cuda.CUDAGraph, list[Tensor], Named]] = {}
        self.pool = torch.cuda.graph_pool_handle() if self.enabled else None

    def disable(self) -> None:
        """Give back the memory that the graphs hold."""
        self.enabled = False
        self.captured.clear()

    def __call__(self, function: Callable[..., Named], *inputs: Tensor) -> Named:
        key = (function, *(x.shape for x in inputs))
        self.calls[key] += 1
        if not self.enabled or self.calls[key] <= EAGER_CALLS:
            return function(*(x.to(self.device, non_blocking=self.device.type == "cuda") for x in inputs))
        if key not in self.captured:
            graph = torch.cuda.CUDAGraph()
            slots = [torch.empty_like(x, device=self.device) for x in inputs]
            # The loader's thread pins memory meanwhile, which only "thread_local" allows.
            with torch.cuda.graph(graph, self.pool, torch.cuda.current_stream(), "thread_local"):
                self.captured[key] = graph, slots, function(*slots)
        graph, slots, output = self.captured[key]
        for slot, x in zip(slots, inputs, strict=True):
            slot.copy_(x, non_blocking=True)
        graph.replay()
        return {name: tensor.clone() for name, tensor in output.items()}
