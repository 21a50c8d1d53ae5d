"""The time that a run under `max_minutes` goes by.

It is read off the real clock only now and then, and runs on at the stage's pace in between.
So those few readings decide the whole schedule, and a rerun that is given them takes the same steps.
"""

from dataclasses import dataclass

from cpc_speech.training.loop.schedule import Progress

TOLERANCE = 0.1  # of the time that the stage has left
LEAST_TOLERANCE = 0.002  # of all its time


def format_readings(readings: dict[int, float]) -> str:
    return " ".join(f"{step}:{seconds:.4f}" for step, seconds in readings.items())


def parse_readings(text: str) -> dict[int, float]:
    pairs = (word.split(":") for word in text.split())
    return {int(step): float(seconds) for step, seconds in pairs}


@dataclass(frozen=True)
class Clock:
    limit: float  # seconds
    recorded: dict[int, float] | None  # an earlier run's readings, which stand in for the real clock

    def advance(self, progress: Progress, real: float, portion: float) -> None:
        """After a step. `portion` is the stage's share of the time that was left when it began."""
        steps = progress.steps_in_stage
        began = progress.began.seconds
        at_pace = began + (progress.seconds - began) * steps / max(1, steps - 1)
        allowed = portion * (self.limit - began)
        tolerance = max(TOLERANCE * (began + allowed - at_pace), LEAST_TOLERANCE * allowed)
        if self.recorded is not None:
            reading = self.recorded.get(progress.step, began + 1 if steps == 1 else None)
        elif steps.bit_count() == 1 or abs(real - at_pace) > tolerance:  # the pace is uncertain at first
            reading = round(max(real, began + 1e-3), 4)
        else:
            reading = None
        progress.seconds = at_pace if reading is None else reading
        if reading is not None and progress.readings is not None:
            progress.readings[progress.step] = reading
