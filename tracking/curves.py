"""Metric series in Sacred's format, each thinned to a bounded number of points."""

import math
import threading
from datetime import UTC, datetime
from typing import Any

MAX_POINTS = 1000


class Curves:
    """Training adds points while Sacred's heartbeat thread reads them."""

    def __init__(self) -> None:
        self.series: dict[str, list[tuple[int, float, str]]] = {}
        self.lock = threading.Lock()
        self.changes = 0

    def add(self, step: int, values: dict[str, float]) -> None:
        """Values that are not finite are left out: JSON has none, and Omniboard draws them as 0."""
        now = datetime.now(UTC).replace(tzinfo=None).isoformat()
        with self.lock:
            self.changes += 1
            for name, value in values.items():
                if math.isfinite(value):
                    points = self.series.setdefault(name, [])
                    points.append((step, float(value), now))
                    if len(points) > MAX_POINTS:
                        points[:] = _thin(points)

    def to_json(self) -> dict[str, Any]:
        with self.lock:
            return {
                name: dict(
                    zip(("steps", "values", "timestamps"), map(list, zip(*points, strict=True)), strict=True)
                )
                for name, points in self.series.items()
            }

    def restore(self, stored: dict[str, Any]) -> None:
        with self.lock:
            self.changes += 1
            for name, series in stored.items():
                self.series[name] = list(
                    zip(series["steps"], series["values"], series["timestamps"], strict=True)
                )


def _thin(points: list[tuple[int, float, str]]) -> list[tuple[int, float, str]]:
    """Keep the newest point, and the first of each stretch of steps. Stretches double as the run grows."""
    stretch = 1 << (2 * points[-1][0] // MAX_POINTS).bit_length()
    firsts = {point[0] // stretch: point for point in reversed(points[:-1])}
    return [*reversed(firsts.values()), points[-1]]
