"""Training runs that differ only in their seed, as one row."""

import logging
import statistics

from cpc_speech.configs.keys import is_setting
from cpc_speech.configs.usage import TRAINING_COMMANDS
from cpc_speech.tracking.comparison.columns import COUNT, DEVIATION, Row, canonical, is_result
from cpc_speech.tracking.comparison.scores import CONDITIONS, SCORING_COMMANDS

log = logging.getLogger("cpc")

MAY_DIFFER = ("seed", "resume", "start_epoch", "job")


def group_seeds(rows: list[Row], continued: set[str]) -> list[Row]:
    """A run that was resumed counts once, as its continuation. So does a seed that was run twice."""
    groups: dict[str, dict[object, Row]] = {}
    for row in rows:
        if row["command"] in TRAINING_COMMANDS and str(row["id"]) not in continued:
            settings = {key: canonical(value) for key, value in sorted(_settings(row).items())}
            groups.setdefault(repr((row["command"], row["status"], settings)), {})[row.get("seed")] = row
    return [_summary(list(by_seed.values())) for by_seed in groups.values()]


def _settings(row: Row) -> Row:
    return {key: value for key, value in row.items() if is_setting(key) and key not in MAY_DIFFER}


def _summary(runs: list[Row]) -> Row:
    first = runs[0]
    steps = [run["step"] for run in runs if run["step"] is not None]
    row = {
        "id": [run["id"] for run in runs],
        "name": ", ".join(dict.fromkeys(run["name"] for run in runs)),
        "command": first["command"],
        "status": first["status"],
        "n": len(runs),
        "duration": round(statistics.mean(run["duration"] for run in runs), 1),
        "step": round(statistics.mean(steps)) if steps else None,
        "task": first["task"],
    }
    unlike = tuple(f"{command}." for command in SCORING_COMMANDS if not _scored_alike(runs, command))
    for column in dict.fromkeys(name for run in runs for name in run):
        if is_result(column) and not column.startswith(unlike):
            values = [run[column] for run in runs if column in run]
            if column.rpartition(".")[2] in CONDITIONS:
                row[column] = values[0]
                continue
            row[column] = statistics.mean(values)
            row[column + DEVIATION] = statistics.stdev(values) if len(values) > 1 else None
            row[column + COUNT] = len(values)
    return row | _settings(first)


def _scored_alike(runs: list[Row], command: str) -> bool:
    scored = [run for run in runs if f"{command}.corpus" in run]
    for condition in CONDITIONS:
        if len({run.get(f"{command}.{condition}") for run in scored}) > 1:
            ids = ",".join(str(run["id"]) for run in runs)
            log.warning(
                "The %s scores of runs %s differ in their %s, and are left out. "
                "Score them together: %s with checkpoint=[%s]",
                *(command, ids, condition, command, ids),
            )
            return False
    return True
