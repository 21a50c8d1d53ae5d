"""Requests to stop: Ctrl-C, SIGTERM, a closed terminal, and SLURM's SIGUSR1 before a time limit."""

import signal
from collections.abc import Callable
from types import FrameType

NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1"
SIGNALS = [getattr(signal, name) for name in NAMES if hasattr(signal, name)]


class Stopped(KeyboardInterrupt):
    """Sacred records a KeyboardInterrupt as INTERRUPTED."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


def _handle_all(handler: Callable[[int, FrameType | None], None]) -> None:
    for number in SIGNALS:
        if not (number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN):  # under nohup
            signal.signal(number, handler)


def stop_at_once() -> None:
    def stop(number: int, frame: FrameType | None) -> None:
        raise Stopped(number)

    _handle_all(stop)


class StopRequest:
    """From now on a signal is only noted, for the loop to act on. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.number = 0
        _handle_all(self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.number and number == signal.SIGINT:
            raise Stopped(number)
        self.number = number
