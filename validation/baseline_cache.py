"""A baseline's scores on a task, cached so that they are not computed again for each checkpoint."""

import hashlib
import json
import pickle
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from cpc_speech.data.system.files import write_atomically
from cpc_speech.model.settings import BASELINES
from cpc_speech.validation.sources.base import FeatureSource

PROTOCOL = 4  # raise it when a score or a baseline is computed differently


def cached_baseline_scores(
    cache: Path, source: FeatureSource, task: Any, score: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    """Return `score()`, from the cache if `source` is a baseline.

    `task` holds everything but the source that the scores depend on.
    """
    if source.identity.get("name") not in (*BASELINES, "untrained"):
        return score()
    key = hashlib.sha256(pickle.dumps((PROTOCOL, source.identity, task))).hexdigest()
    path = cache / "scores" / f"{key[:32]}.json"
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    scores = score()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(scores).encode())
    return scores
