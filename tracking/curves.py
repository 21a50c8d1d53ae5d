"""Metric series in Sacred's format, each thinned to a bounded number of points."""

import math
from datetime import UTC, datetime
from typing import Any, NamedTuple

MAX_POINTS = 1000
COLUMNS = ("steps", "values", "timestamps")


class Point(NamedTuple):
    step: int
    value: float
    time: str


class Curves:
    def __init__(self, stored: dict[str, Any] | None = None) -> None:
        self.series: dict[str, list[Point]] = {
            name: [Point(*row) for row in zip(*(series[column] for column in COLUMNS), strict=True)]
            for name, series in (stored or {}).items()
        }

    def add(self, step: int, values: dict[str, float], time: datetime | None = None) -> None:
        """Values that are not finite are left out: JSON has none, and Omniboard draws them as 0."""
        now = (time or datetime.now(UTC)).replace(tzinfo=None).isoformat()
        for name, value in values.items():
            if math.isfinite(value):
                points = self.series.setdefault(name, [])
                points.append(Point(step, float(value), now))
                if len(points) > MAX_POINTS:
                    points[:] = _thin(points)

    def to_json(self) -> dict[str, Any]:
        stored = {}
        for name, points in self.series.items():
            steps, values, times = zip(*points, strict=True)
            stored[name] = {"steps": list(steps), "values": list(values), "timestamps": list(times)}
        return stored


def _thin(points: list[Point]) -> list[Point]:
    """Keep the newest point, and the first of each stretch of steps. Stretches double as the run grows."""
    *older, newest = points
    stretch = 1
    while newest.step // stretch >= MAX_POINTS // 2:
        stretch *= 2
    firsts: dict[int, Point] = {}
    for point in older:
        firsts.setdefault(point.step // stretch, point)
    return [*firsts.values(), newest]
