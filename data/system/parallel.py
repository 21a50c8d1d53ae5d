"""Work on all cores, in order, holding only a few results at a time."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import numpy as np
from tqdm import tqdm

from cpc_speech.model.errors import InputError

Task = TypeVar("Task")
Result = TypeVar("Result")
FEW_TASKS = 64  # not worth starting processes for


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _in_order(
    pool: Executor, work: Callable[[Task], Result], tasks: Iterable[Task], ahead: int
) -> Generator[Result, None, None]:
    pending: deque[Future[Result]] = deque()
    try:
        for task in tasks:
            pending.append(pool.submit(work, task))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def read_ahead(
    read: Callable[[Task], Result], tasks: Iterable[Task], threads: int
) -> Generator[Result, None, None]:
    """Like `map`, in threads."""
    return _in_order(ThreadPoolExecutor(threads), read, tasks, 2 * threads)


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and end with it however it ends."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=wait, daemon=True).start()


def _run_group(work: Callable[[Task], Result], tasks: Sequence[Task] | np.ndarray) -> list[Result]:
    return [work(task) for task in tasks]


def on_all_cores(
    work: Callable[[Task], Result], tasks: Sequence[Task] | np.ndarray, title: str, at_once: int = 8
) -> Iterator[Result]:
    """Like `map` over files, with a progress bar. A worker takes up to `at_once` tasks at a time.

    Workers are processes where possible, since decoders call Python too often for threads to scale.
    """
    pool: Executor
    # Forked, since a spawned process would run the user's program again.
    if sys.platform == "linux" and len(tasks) > FEW_TASKS and not multiprocessing.current_process().daemon:
        pool = ProcessPoolExecutor(cores(), multiprocessing.get_context("fork"), _follow_parent)
    else:
        pool = ThreadPoolExecutor(cores())
    # Small groups when the tasks are few, so that no core is left idle at the end.
    size = max(1, min(at_once, len(tasks) // (16 * cores())))
    groups = (tasks[at : at + size] for at in range(0, len(tasks), size))
    with tqdm(total=len(tasks), desc=title, unit="file", delay=1, disable=None, leave=False) as bar:
        try:
            for results in _in_order(pool, partial(_run_group, work), groups, 8 * cores()):
                bar.update(len(results))
                yield from results
        except BrokenExecutor:
            raise InputError(f"{title} stopped because one of its processes was killed. Run again") from None
