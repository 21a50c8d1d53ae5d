"""A table of the runs in `log_dir`, with the settings in which they differ."""

import csv
import io
import json
from datetime import timedelta
from pathlib import Path
from typing import Any

from tabulate import tabulate

from cpc_speech.configs.resolve import flatten, nearest
from cpc_speech.model.errors import InputError
from cpc_speech.tracking.records import Info, RunRecord, list_runs, skipping

Row = dict[str, Any]


def compare_runs(log_dir: str | Path = "logs", sort: str = "id") -> list[Row]:
    return _sorted(_compare(list_runs(Path(log_dir))), sort)


def render(rows: list[Row], style: str) -> str:
    if style == "json":
        return json.dumps(rows, indent=1)
    if style == "csv":
        cells = [*map(list, rows[:1]), *([*map(_as_cell, row.values())] for row in rows)]
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows(cells)
        return text.getvalue().removesuffix("\n")
    cells = [[_as_text(key, value) for key, value in row.items()] for row in rows]
    return tabulate(cells, list(rows[0]), disable_numparse=True) if rows else "No runs"


def _compare(records: list[RunRecord]) -> list[Row]:
    facts, settings, results = [], [], []
    for record in records:
        with skipping(record):
            info, stored, run = record.read("info", Info), flatten(record.config), record.run
            row = {"id": int(record.folder.name), "command": run.command, "status": record.status}
            seconds = (record.last_seen - run.start_time).total_seconds()
            facts.append(row | {"duration": round(seconds, 1), "step": info.step})
            settings.append({key: value for key, value in stored.items() if key != "log_dir"})
            results.append(dict(info.results))

    first: Row = {}
    differing = {
        key for run in settings for key, value in run.items() if first.setdefault(key, value) != value
    }
    metrics = list({name: None for run in results for name in run})
    return [
        row
        | {name: scores.get(name) for name in metrics}
        | {key: given.get(key) for key in sorted(differing)}
        for row, scores, given in zip(facts, results, settings, strict=True)
    ]


def _sorted(rows: list[Row], order: str) -> list[Row]:
    column = order.removeprefix("-")
    if rows and column not in rows[0]:
        raise InputError(
            f"runs.sort: there is no column {column}. Did you mean {nearest(column, list(rows[0]))}?"
        )

    def key(row: Row) -> tuple[float, str]:
        return (row[column], "") if isinstance(row[column], int | float) else (float("inf"), str(row[column]))

    present = sorted((row for row in rows if row[column] is not None), key=key, reverse=order.startswith("-"))
    return present + [row for row in rows if row[column] is None]


def _as_cell(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def _as_text(column: str, value: Any) -> str:
    if column == "duration":
        return str(timedelta(seconds=round(value)))
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
