"""One row for each run: its facts, its results, and the settings in which the runs differ."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cpc_speech.configs.keys import fields, flatten, has_fact, is_custom, is_setting, is_used_in, nearest
from cpc_speech.model.errors import InputError
from cpc_speech.model.migrations import RENAMED_SETTINGS, objective_of_old_run, upgrade_config
from cpc_speech.model.settings import Fact
from cpc_speech.tracking.comparison.columns import Row, canonical
from cpc_speech.tracking.comparison.groups import group_seeds
from cpc_speech.tracking.comparison.scores import latest_scores, scored_sources
from cpc_speech.tracking.records import Info, RunRecord, list_runs, skipping

TASK_METRICS = ("loss.valid", "accuracy.valid")


def compare_runs(
    log_dir: str | Path = "logs", sort: str = "id", where: Sequence[str] = (), group: bool = False
) -> list[Row]:
    """`where` holds conditions such as `status=COMPLETED`, all of which must hold.

    `group` makes one row of the training runs that differ only in their seed.
    """
    records = list_runs(Path(log_dir))
    rows = _read(records)
    for condition in where:
        column, _, wanted = condition.partition("=")
        column = column_named(column.strip(), rows, "runs.filter")
        rows = [row for row in rows if column in row and _equals(row[column], wanted.strip())]
    if group:
        rows = group_seeds(rows, _continued(records))
    column = column_named(sort.removeprefix("-"), rows, "runs.sort")
    columns = [name for name in {name: None for row in rows for name in row} if not is_setting(name)]
    ordered = _sorted(rows, column, downwards=sort.startswith("-"))
    return [{name: row.get(name) for name in columns + _differing_settings(rows)} for row in ordered]


def _differing_settings(rows: list[Row]) -> list[str]:
    values = {(key, canonical(value)) for row in rows for key, value in row.items() if is_setting(key)}
    return sorted(key for key, count in Counter(key for key, _ in values).items() if count > 1)


def _sorted(rows: list[Row], column: str, downwards: bool) -> list[Row]:
    def rank(row: Row) -> tuple[float, str]:
        value = row[column][0] if column == "id" and isinstance(row[column], list) else row[column]
        return (value, "") if isinstance(value, int | float) else (float("inf"), str(value))

    present = sorted((row for row in rows if row.get(column) is not None), key=rank, reverse=downwards)
    if column in TASK_METRICS:
        present.sort(key=lambda row: row["task"])
    return present + [row for row in rows if row.get(column) is None]


def _continued(records: list[RunRecord]) -> set[str]:
    """The ids of the runs that a later one has resumed."""
    ids = set()
    for record in records:
        with suppress(InputError):
            if parent := record.run.meta.parent:
                folder = (record.folder / parent.folder).resolve()
                if folder.parent == record.folder.parent.resolve():
                    ids.add(folder.name)
    return ids


def _read(records: list[RunRecord]) -> list[Row]:
    infos = {}
    for record in records:
        with skipping(record):
            info = record.read("info", Info)
            if record.run and record.config is not None:  # either is refused if it is damaged
                # The scores of several models are theirs, and none is the run's own.
                infos[record] = info if len(scored_sources(record)) < 2 else Info(step=info.step)
    scores = latest_scores(list(infos))
    rows = []
    tasks: dict[str, int] = {}
    for record, info in infos.items():
        with skipping(record):
            settings = _settings(record)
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
            rows.append(facts | _results(record, info, scores.get(record.folder.name, {})) | settings)
    return rows


def _settings(record: RunRecord) -> Row:
    stored = upgrade_config(flatten(record.config))
    return {
        key: value
        for key, value in stored.items()
        if is_setting(key) and key != "log_dir" and not key.startswith("recorded.")
    }


def _results(record: RunRecord, info: Info, scores: dict[str, Row]) -> Row:
    results: Row = dict(info.results)
    if record.run.command == "train" and any(name.startswith("abx.") for name in results):
        results["abx.corpus"] = "held out"
    for command, columns in scores.items():
        results = {name: x for name, x in results.items() if not name.startswith(f"{command}.")} | columns
    return results


def _task(objective: str, settings: Row) -> str:
    """What a run's loss means: it is lower with fewer negatives or clusters, or with easier audio."""

    def decides(key: str) -> bool:
        if is_custom(key):  # those of a user's objective may
            return bool(settings.get("objective"))
        # Neutral values are left out, since runs from before a setting existed lack it.
        return (
            has_fact(key, Fact.TASK)
            and is_used_in(key, [objective])
            and settings[key] != fields()[key].default
        )

    return repr((objective, {key: canonical(settings[key]) for key in sorted(settings) if decides(key)}))


def column_named(name: str, rows: list[Row], setting: str) -> str:
    column = RENAMED_SETTINGS.get(name, name)
    known = list(dict.fromkeys(name for row in rows for name in row))
    if rows and column not in known:
        results = [name for name in known if name.startswith(column) and not is_setting(name)]
        raise InputError(
            f"{setting}: there is no column {column}. Did you mean {nearest(column, results or known)}?"
        )
    return column


def _equals(value: object, text: str) -> bool:
    with suppress(ValueError):
        if isinstance(value, int | float):
            return value == float(text)
    return str(value).lower() == text.lower()
