"""Rows of runs as text: for a terminal, a program, a spreadsheet or a paper."""

import csv
import io
import json
import re
import shutil
import textwrap
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from tabulate import LATEX_ESCAPE_RULES, tabulate

from cpc_speech.configs.keys import is_setting
from cpc_speech.tracking.comparison.columns import COUNT, DEVIATION, FACTS, Row, canonical, is_rate, is_result
from cpc_speech.tracking.comparison.rows import column_named

LONGEST_NAME = 16
LONGEST_VALUE = 40
LATEX = str.maketrans(LATEX_ESCAPE_RULES | {"±": r"$\pm$", "[": "{[}", "|": r"\textbar{}"})
MARKDOWN_MARKS = re.compile(r"[\\`*|<>\[\]&$~]|(?<![^\W_])_|_(?![^\W_])")


def render(rows: list[Row], style: str, columns: Sequence[str] = ()) -> str:
    """`columns` chooses among those of the rows."""
    columns = [column_named(name, rows, "runs.columns") for name in columns]
    if style in ("json", "csv"):
        if columns:
            kept = [name + ending for name in columns for ending in ("", DEVIATION, COUNT)]
            rows = [{name: row[name] for name in kept if name in row} for row in rows]
        return json.dumps(rows, indent=1) if style == "json" else _as_csv(rows)
    if not rows:
        return "No runs"
    if style == "table" and not columns:
        return _for_a_terminal(rows)
    return _for_a_paper(rows, style, columns or _columns_of_a_paper(rows))


def _as_csv(rows: list[Row]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    if rows:
        writer.writerow(rows[0].keys())
    writer.writerows(map(_as_cell, row.values()) for row in rows)
    return text.getvalue().removesuffix("\n")


def _as_cell(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def _for_a_terminal(rows: list[Row]) -> str:
    """A line of facts per run, then its results, then the settings in which it departs from most."""
    names = [name for name in FACTS if name in rows[0]]
    facts = [[_shortened(name, row[name]) for name in names] for row in rows]
    header, rule, *lines = tabulate(facts, names, disable_numparse=True).splitlines()
    usual = {}
    for key in filter(is_setting, rows[0]):
        for command in {row["command"] for row in rows}:
            values = [canonical(row[key]) for row in rows if row["command"] == command]
            value, count = Counter(values).most_common(1)[0]
            usual[key, command] = value if 2 * count > len(values) > 1 else "None"
    wrapper = textwrap.TextWrapper(
        max(50, shutil.get_terminal_size().columns), "      ", "      ", break_on_hyphens=False
    )
    table = [header, rule]
    for line, row in zip(lines, rows, strict=True):
        results = [key for key in row if is_result(key) and row[key] is not None]
        settings = [
            key for key in row if is_setting(key) and canonical(row[key]) != usual[key, row["command"]]
        ]
        table.append(line)
        for keys in (results, settings):
            words = [
                f"{key}={_shortened(key, row[key]) or None}{_spread(row, key, 1, '.2g')}" for key in keys
            ]
            table += wrapper.wrap(" ".join(word.replace(" ± ", "±") for word in words))
    return "\n".join(table)


def _spread(row: Row, column: str, scale: float, style: str) -> str:
    """What follows a mean over seeds: their deviation, and their number if some lack the result."""
    deviation = row.get(column + DEVIATION)
    count = row.get(column + COUNT)
    text = "" if deviation is None else f" ± {scale * deviation:{style}}"
    return text if count in (None, row.get("n")) else f"{text} (n={count})"


def _as_text(column: str, value: Any) -> str:
    if value is None:
        return ""
    if column == "duration":
        return str(timedelta(seconds=round(value)))
    if column == "id" and isinstance(value, list):
        return ",".join(map(str, value))
    return f"{value:.4g}" if isinstance(value, float) else " ".join(str(value).split())


def _shortened(column: str, value: Any) -> str:
    text = _as_text(column, value)
    longest = LONGEST_NAME if column == "name" else LONGEST_VALUE
    return text if len(text) <= longest else f"...{text[3 - longest :]}"


def _columns_of_a_paper(rows: list[Row]) -> list[str]:
    filled = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    statuses = ["status"] if any(row["status"] != "COMPLETED" for row in rows) else []
    facts = ["name", "n"] if "n" in filled else ["id", "name"]
    return [*facts, *statuses, *filter(is_setting, filled), *filter(is_result, filled)]


def _for_a_paper(rows: list[Row], style: str, columns: list[str]) -> str:
    numbers = {name for name in columns if is_result(name) and any(type(row[name]) is float for row in rows)}
    rates = set(filter(is_rate, numbers))

    def cell(row: Row, column: str) -> str:
        if column not in numbers or row[column] is None:
            return _as_text(column, row[column])
        scale, digits = (100, ".2f") if column in rates else (1, ".3f")
        return f"{scale * row[column]:{digits}}{_spread(row, column, scale, digits)}"

    def escaped(text: str) -> str:
        if style == "latex":
            return text.translate(LATEX)
        return MARKDOWN_MARKS.sub(r"\\\g<0>", text) if style == "markdown" else text

    header = [escaped(f"{name} (%)" if name in rates else name) for name in columns]
    cells = [[escaped(cell(row, name)) for name in columns] for row in rows]
    alignment = ["right" if name in numbers else "left" for name in columns]
    form = {"latex": "latex_raw", "markdown": "pipe", "table": "simple"}[style]
    return tabulate(cells, header, form, disable_numparse=True, colalign=alignment)
