"""A network on many small inputs. Their operations are too small to share out, so threads take whole ones."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

import torch
from torch import nn

from cpc_speech.data.system.parallel import Result, Task, read_ahead
from cpc_speech.model.features.inference import device_of, evaluating

GPU_THREADS = 4  # each holds an input on the device


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    with ExitStack() as restore:
        if count != torch.get_num_threads():  # setting it also drops oneDNN's plans
            restore.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(count)
        yield


@contextmanager
def map_in_threads(
    model: nn.Module, work: Callable[[Task], Result], tasks: Sequence[Task], most_workers: int | None = None
) -> Iterator[Iterator[Result]]:
    """Like `map`, with the model evaluating. Meanwhile the caller has one worker's share of the threads."""
    threads = torch.get_num_threads()
    most = threads if device_of(model).type == "cpu" else min(threads, GPU_THREADS)
    workers = max(1, min(most, most_workers or most, len(tasks)))

    def in_worker(task: Task) -> Result:
        torch.set_num_threads(threads // workers)
        return work(task)

    with (
        evaluating(model, may_use_bf16=False),  # or the caller's own arithmetic would be in bf16
        torch_threads(threads // workers),
        closing(read_ahead(in_worker, tasks, workers)) as results,
    ):
        yield results
