"""Where this process stands among those that torchrun started. Imports no torch."""

import os
from typing import NamedTuple


class Place(NamedTuple):
    size: int = 1
    rank: int = 0
    local_rank: int = 0


def own_place() -> Place:
    size = int(os.environ.get("WORLD_SIZE", 1))
    if size == 1:
        return Place()
    return Place(size, int(os.environ.get("RANK", 0)), int(os.environ.get("LOCAL_RANK", 0)))
