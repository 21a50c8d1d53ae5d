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
        console = next((handler for handler in log.handlers if isinstance(handler, Console)), None)
        if console is None:
            console = Console()
            log.addHandler(console)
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
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        log.error("%s", f"rank {rank}: {message}" if rank else message)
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
        self.first_step = 0
        self.first_time = -math.inf
        self.printed_time = -math.inf

    def advance(self, step: int, steps_left: float) -> None:
        if self.bar is None:
            layout = "{percentage:3.0f}%|{bar}| step {n}{postfix}, {remaining} left"
            self.bar = tqdm(initial=step, bar_format=layout, disable=None, leave=False, smoothing=0.05)
            self.first_step = step
            self.first_time = time.monotonic()
        self.bar.total = step + math.ceil(steps_left)
        self.bar.update(step - self.bar.n)

    def show(self, step: int, steps_left: float, status: str) -> None:
        self.advance(step, steps_left)
        assert self.bar is not None
        self.bar.set_postfix_str(status, refresh=False)
        now = time.monotonic()
        if now - self.printed_time >= SECONDS_BETWEEN_LINES or not steps_left:
            self.printed_time = now
            if steps_left and step > self.first_step:
                pace = (now - self.first_time) / (step - self.first_step)
                status += f", {tqdm.format_interval(pace * steps_left)} left"
            log.info("Step %d: %s", step, status, extra={"file_only": not self.bar.disable})

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
            self.bar = None
