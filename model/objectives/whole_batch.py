"""For a loss that needs its whole batch, where a CPU's cores each compute a part of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

Gather = Callable[[Tensor], Tensor]

_gather: ContextVar[Gather] = ContextVar("gather", default=lambda rows: rows)


def gather(rows: Tensor) -> Tensor:
    """These rows, joined along the first axis with those of the batch's other parts, if there are any."""
    return _gather.get()(rows)


@contextmanager
def gathering_by(function: Gather) -> Iterator[None]:
    before = _gather.set(function)
    try:
        yield
    finally:
        _gather.reset(before)
