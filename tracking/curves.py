"""Metric series in Sacred's format, each thinned to a bounded number of points."""

import math
from datetime import UTC, datetime
from typing import Any

MAX_POINTS = 1000
COLUMNS = ("steps", "values", "timestamps")


class Curves:
    def __init__(self, stored: dict[str, Any] | None = None) -> None:
        self.series: dict[str, list[tuple[int, float, str]]] = {
            name: list(zip(*(series[column] for column in COLUMNS), strict=True))
            for name, series in (stored or {}).items()
        }

    def add(self, step: int, values: dict[str, float], time: datetime | None = None) -> None:
        """Values that are not finite are left out: JSON has none, and Omniboard draws them as 0."""
        now = (time or datetime.now(UTC)).replace(tzinfo=None).isoformat()
        for name, value in values.items():
            if math.isfinite(value):
                points = self.series.setdefault(name, [])
                points.append((step, float(value), now))
                if len(points) > MAX_POINTS:
                    points[:] = _thin(points)

    def to_json(self) -> dict[str, Any]:
        return {
            name: dict(zip(COLUMNS, map(list, zip(*points, strict=True)), strict=True))
            for name, points in self.series.items()
        }


def _thin(points: list[tuple[int, float, str]]) -> list[tuple[int, float, str]]:
    """Keep the newest point, and the first of each stretch of steps. Stretches double as the run grows."""
    stretch = 1 << (2 * points[-1][0] // MAX_POINTS).bit_length()
    firsts = {point[0] // stretch: point for point in reversed(points[:-1])}
    return [*reversed(firsts.values()), points[-1]]
