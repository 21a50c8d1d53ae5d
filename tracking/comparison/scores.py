"""What `probe` and `abx` found, given back to the runs that trained the models."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from cpc_speech.configs.values import as_list
from cpc_speech.model.errors import InputError
from cpc_speech.tracking.records import RunRecord, skipping

SCORING_COMMANDS = ("abx", "probe")
CONDITIONS = ("corpus", "layer", "step")  # of a score, which stand beside it as `abx.corpus` and so on


class Scored(NamedTuple):
    """One source in one run of `probe` or `abx`."""

    identity: dict[str, Any]
    values: dict[str, float]


def scored_sources(record: RunRecord) -> list[Scored]:
    """Those that were asked for, without the baselines."""
    command = record.run.command
    if command not in SCORING_COMMANDS or not (record.folder / f"{command}.json").exists():
        return []
    summary = record.read(command)
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        identities = summary.get("sources") or {"model": summary["model"]}
        return [Scored(dict(identity), _values(summary, title)) for title, identity in identities.items()]
    raise InputError(f"its {command}.json is damaged")


def _values(summary: dict[str, Any], title: str) -> dict[str, float]:
    if "errors" in summary:
        return {condition: float(error) for condition, error in summary["errors"][title].items()}
    return {probe: float(row[title]["value"]) for probe, row in summary["probes"].items()}


def latest_scores(records: list[RunRecord]) -> dict[str, dict[str, dict[str, Any]]]:
    """By the id of a training run and then by command: the columns from the latest run that scored it."""
    by_id = {record.folder.name: record for record in records}
    found: dict[str, dict[str, dict[str, Any]]] = {}
    for record in records:
        with skipping(record):
            # Of several from one run, the last stands: its best model or latest step, at its default layer.
            for scored in sorted(scored_sources(record), key=_preference):
                trainer = by_id.get(_run_of(scored, record))
                if trainer and trainer.run.start_time < record.run.start_time:  # an id can be used again
                    found.setdefault(trainer.folder.name, {})[record.run.command] = _columns(scored, record)
    return found


def _is_best_model(scored: Scored) -> bool:
    return Path(scored.identity.get("file", "")).name == "best.safetensors"


def _preference(scored: Scored) -> tuple[bool, int, bool]:
    return (
        _is_best_model(scored),
        scored.identity.get("step", 0),
        scored.identity.get("is_default_layer", False),
    )


def _run_of(scored: Scored, record: RunRecord) -> str:
    """The id of the run that holds its file, in `log_dir` as it is called now or was called then."""
    file = Path(scored.identity.get("file", ""))
    for log_dir in (record.folder.parent.absolute(), Path(record.config.get("log_dir", "logs"))):
        if file.is_relative_to(log_dir) and file != log_dir:
            return file.relative_to(log_dir).parts[0]
    return ""


def _columns(scored: Scored, record: RunRecord) -> dict[str, Any]:
    identity = scored.identity
    conditions = {"corpus": ", ".join(as_list(record.config.get("corpus"))) or "demo"}
    if not identity.get("is_default_layer", not record.config.get("layer")):
        conditions["layer"] = identity["layer"]
    if not _is_best_model(scored):
        conditions["step"] = identity["step"]
    return {f"{record.run.command}.{name}": x for name, x in (scored.values | conditions).items()}
