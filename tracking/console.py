"""What the user sees. Log lines also go to the run's `cout.txt`; the progress bar does not."""

import io
import logging
import math
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from pathlib import Path

from tqdm import tqdm

from cpc_speech.model.errors import InputError

log = logging.getLogger("cpc")

SECONDS_BETWEEN_LINES = 10


class Console(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.unsaved: list[str] = []
        self.copy: Path | None = None

    def emit(self, record: logging.LogRecord) -> None:
        prefix = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}.get(record.levelno, "")
        line = prefix + record.getMessage()
        self.unsaved.append(line + "\n")
        with suppress(OSError):  # a closed pipe or a full disk must not end the run from here
            if self.copy:
                with self.copy.open("a", encoding="utf-8", errors="backslashreplace") as copy:
                    copy.writelines(self.unsaved)
                self.unsaved.clear()
        with suppress(OSError):
            if not getattr(record, "file_only", False):
                stream = sys.stderr if prefix else sys.stdout
                tqdm.write(line, stream)
                stream.flush()


@contextmanager
def open_console(quiet: bool) -> Iterator[Console]:
    with ExitStack() as restore:
        if not (console := next((h for h in log.handlers if isinstance(h, Console)), None)):
            log.addHandler(console := Console())
            restore.callback(log.removeHandler, console)
            restore.callback(log.setLevel, log.level)
            restore.callback(setattr, log, "propagate", log.propagate)
            log.setLevel(logging.ERROR if quiet else logging.INFO)
            log.propagate = False
        yield console


@contextmanager
def errors_as_one_line(rank: int) -> Iterator[None]:
    """For a command line: what the user can fix ends the process with a message and no traceback."""
    try:
        yield
    except BrokenPipeError:  # as in `runs | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(1)
    except (InputError, OSError) as error:
        message = (
            f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
        )
        log.error("%s%s", f"rank {rank}: " if rank else "", message)
        sys.exit(1)


@contextmanager
def colours_only_on_a_terminal() -> Iterator[None]:
    with redirect_stdout(io.StringIO()) as text:
        yield
    print(text.getvalue() if sys.stdout.isatty() else re.sub(r"\x1b\[\d+m", "", text.getvalue()), end="")


class ProgressDisplay:
    """A bar on a terminal, and a plain line now and then anywhere else."""

    def __init__(self) -> None:
        self.bar: tqdm | None = None
        self.first = self.printed = (0, -math.inf)  # a step, and when it ended

    def advance(self, step: int, steps_left: float) -> None:
        if self.bar is None:
            layout = "{percentage:3.0f}%|{bar}| step {n}{postfix}, {remaining} left"
            self.bar = tqdm(initial=step, bar_format=layout, disable=None, leave=False, smoothing=0.05)
            self.first = step, time.monotonic()
        self.bar.total = step + math.ceil(steps_left)
        self.bar.update(step - self.bar.n)

    def show(self, step: int, steps_left: float, status: str) -> None:
        self.advance(step, steps_left)
        assert self.bar is not None
        self.bar.set_postfix_str(status, refresh=False)
        now = time.monotonic()
        if now - self.printed[1] >= SECONDS_BETWEEN_LINES or not steps_left:
            self.printed = step, now
            if steps_left and step > self.first[0]:
                pace = (now - self.first[1]) / (step - self.first[0])
                status += f", {tqdm.format_interval(pace * steps_left)} left"
            log.info("Step %d: %s", step, status, extra={"file_only": not self.bar.disable})

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
