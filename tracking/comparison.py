"""The runs in `log_dir` side by side, with the settings in which they differ."""

import csv
import io
import json
import shutil
import textwrap
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from tabulate import tabulate

from cpc_speech.configs.keys import fields, flatten, has_fact, is_used_in, nearest
from cpc_speech.model.errors import InputError
from cpc_speech.model.migrations import RENAMED_SETTINGS, objective_of_old_run, upgrade_config
from cpc_speech.model.settings import Fact
from cpc_speech.tracking.records import Info, RunRecord, list_runs, skipping

Row = dict[str, Any]
FACTS = ("id", "name", "command", "status", "duration", "step", "task")
TASK_METRICS = ("loss.valid", "accuracy.valid")
LONGEST_NAME = 16
LONGEST_VALUE = 40


def compare_runs(log_dir: str | Path = "logs", sort: str = "id", where: Sequence[str] = ()) -> list[Row]:
    """`where` holds conditions such as `status=COMPLETED`, all of which must hold."""
    rows = _read(list_runs(Path(log_dir)))
    for condition in where:
        column, _, wanted = condition.partition("=")
        column = _column_named(column.strip(), rows, "runs.filter")
        rows = [row for row in rows if column in row and _equals(row[column], wanted.strip())]
    column = _column_named(sort.removeprefix("-"), rows, "runs.sort")
    columns = [name for name in {name: None for row in rows for name in row} if name not in fields()]
    values = {(key, _canonical(value)) for row in rows for key, value in row.items() if key in fields()}
    differing = sorted(key for key, count in Counter(key for key, _ in values).items() if count > 1)

    def rank(row: Row) -> tuple[float, str]:
        return (row[column], "") if isinstance(row[column], int | float) else (float("inf"), str(row[column]))

    present = sorted(
        (row for row in rows if row.get(column) is not None), key=rank, reverse=sort.startswith("-")
    )
    if column in TASK_METRICS:
        present.sort(key=lambda row: row["task"])
    ordered = present + [row for row in rows if row.get(column) is None]
    return [{name: row.get(name) for name in columns + differing} for row in ordered]


def _read(records: list[RunRecord]) -> list[Row]:
    rows = []
    tasks: dict[str, int] = {}
    for record in records:
        with skipping(record):
            info = record.read("info", Info)
            stored = upgrade_config(flatten(record.config))
            settings = {key: value for key, value in stored.items() if key in fields() and key != "log_dir"}
            task = None
            if "model" in record.config:
                objective = info.best_objective or objective_of_old_run(settings, record.status)
                task = tasks.setdefault(_task(objective, settings), len(tasks) + 1)
            facts = {
                "id": int(record.folder.name),
                "name": record.run.experiment.name,
                "command": record.run.command,
                "status": record.status,
                "duration": round((record.last_seen - record.run.start_time).total_seconds(), 1),
                "step": info.step,
                "task": task,
            }
            rows.append(facts | dict(info.results) | settings)
    return rows


def _task(objective: str, settings: Row) -> str:
    """What a run's loss means: it is lower with fewer negatives or clusters, or with easier audio."""
    # Neutral values are left out, since runs from before a setting existed lack it.
    deciding = {
        key: _canonical(value)
        for key, value in sorted(settings.items())
        if has_fact(key, Fact.TASK) and is_used_in(key, [objective]) and value != fields()[key].default
    }
    return repr((objective, deciding))


def _canonical(value: Any) -> str:
    return repr(float(value) if type(value) is int else value)


def _column_named(name: str, rows: list[Row], setting: str) -> str:
    column = RENAMED_SETTINGS.get(name, name)
    known = list(dict.fromkeys(name for row in rows for name in row))
    if rows and column not in known:
        results = [name for name in known if name.startswith(column) and name not in fields()]
        raise InputError(
            f"{setting}: there is no column {column}. Did you mean {nearest(column, results or known)}?"
        )
    return column


def _equals(value: Any, text: str) -> bool:
    with suppress(ValueError):
        if isinstance(value, int | float):
            return value == float(text)
    return str(value).lower() == text.lower()


def render(rows: list[Row], style: str) -> str:
    if style == "json":
        return json.dumps(rows, indent=1)
    if style == "csv":
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        if rows:
            writer.writerow(rows[0].keys())
        writer.writerows(map(_as_cell, row.values()) for row in rows)
        return text.getvalue().removesuffix("\n")
    return _as_table(rows) if rows else "No runs"


def _as_table(rows: list[Row]) -> str:
    """A line of facts per run, then its results, then the settings in which it departs from most."""
    facts = [[_as_text(name, row[name]) for name in FACTS] for row in rows]
    header, rule, *lines = tabulate(facts, FACTS, disable_numparse=True).splitlines()
    usual = {}
    for key in (key for key in rows[0] if key in fields()):
        for command in {row["command"] for row in rows}:
            values = [_canonical(row[key]) for row in rows if row["command"] == command]
            value, count = Counter(values).most_common(1)[0]
            usual[key, command] = value if 2 * count > len(values) > 1 else "None"
    wrapper = textwrap.TextWrapper(
        max(50, shutil.get_terminal_size().columns), "      ", "      ", break_on_hyphens=False
    )
    table = [header, rule]
    for line, row in zip(lines, rows, strict=True):
        results = [key for key in row if key not in FACTS and key not in fields() and row[key] is not None]
        settings = [
            key for key in row if key in fields() and _canonical(row[key]) != usual[key, row["command"]]
        ]
        table.append(line)
        for keys in (results, settings):
            table += wrapper.wrap(" ".join(f"{key}={_as_text(key, row[key]) or None}" for key in keys))
    return "\n".join(table)


def _as_cell(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def _as_text(column: str, value: Any) -> str:
    if column == "duration":
        return str(timedelta(seconds=round(value)))
    if value is None:
        return ""
    text = f"{value:.4g}" if isinstance(value, float) else " ".join(str(value).split())
    longest = LONGEST_NAME if column == "name" else LONGEST_VALUE
    return text if len(text) <= longest else f"...{text[3 - longest :]}"
