"""The kinds of column in a row: facts, results and settings."""

from typing import Any

from cpc_speech.configs.keys import is_setting

Row = dict[str, Any]
FACTS = ("id", "name", "command", "status", "n", "duration", "step", "task")
DEVIATION = "_std"  # ends the name of the column that holds a result's standard deviation over seeds
COUNT = "_n"  # and of the one that counts its seeds


def is_result(column: str) -> bool:
    return column not in FACTS and not is_setting(column) and not column.endswith((DEVIATION, COUNT))


def is_rate(column: str) -> bool:
    """Papers give these in percent."""
    return column.startswith(("abx.", "probe.")) or "accuracy" in column or column.startswith("error.")


def canonical(value: Any) -> str:
    return repr(float(value) if type(value) is int else value)
