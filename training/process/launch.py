"""This process: its place among those that torchrun started, and its memory. Imports no torch."""

import atexit
import ctypes
import gc
import os
import platform
from typing import NamedTuple

M_MXFAST, M_TRIM_THRESHOLD, M_MMAP_MAX = 1, -1, -4


class Place(NamedTuple):
    size: int = 1
    rank: int = 0
    local_rank: int = 0
    local_size: int = 1  # the processes on this node


def own_place() -> Place:
    size = int(os.environ.get("WORLD_SIZE", 1))
    if size == 1:
        return Place()
    return Place(
        size,
        int(os.environ.get("RANK", 0)),
        int(os.environ.get("LOCAL_RANK", 0)),
        int(os.environ.get("LOCAL_WORLD_SIZE", size)),
    )


def keep_freed_memory() -> None:
    """For good: glibc returns large blocks to the kernel at once, so every step would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MXFAST, 0)  # tiny blocks that are never merged would fence the large ones off
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def collect_garbage_rarely() -> None:
    """PyTorch's import makes many objects that live for good, and each collection searches them."""
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
