"""Requests to stop: Ctrl-C, SIGTERM, a closed terminal, and SLURM's SIGUSR1 before a time limit."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType
from typing import Self

NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1"
SIGNALS = [getattr(signal, name) for name in NAMES if hasattr(signal, name)]


class Stopped(KeyboardInterrupt):
    """Sacred records a KeyboardInterrupt as INTERRUPTED."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


@contextmanager
def _handling(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    with ExitStack() as restore:
        for number in SIGNALS if threading.current_thread() is threading.main_thread() else []:
            if number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN:  # under nohup
                continue
            # `_stop` is not put back, or a late signal would cut the run's records short.
            if (before := signal.signal(number, handler)) is not _stop:
                restore.callback(signal.signal, number, before)
        yield


def _stop(number: int, frame: FrameType | None) -> None:
    raise Stopped(number)


def stopping_at_once() -> AbstractContextManager[None]:
    return _handling(_stop)


class StopRequest(ExitStack):
    """Within this context a signal is only noted, for the loop to act on. A second Ctrl-C stops at once."""

    number = 0

    def __enter__(self) -> Self:
        self.enter_context(_handling(self._note))
        return self

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.number and number == signal.SIGINT:
            raise Stopped(number)
        self.number = number
