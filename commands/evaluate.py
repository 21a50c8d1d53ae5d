"""`probe` and `abx`: tracked runs that score features."""

import json
import logging
from pathlib import Path
from typing import Any

from tabulate import tabulate

from cpc_speech.commands import Job
from cpc_speech.commands.shared import open_corpus, open_phones, open_source
from cpc_speech.configs.schema import Config
from cpc_speech.data.files import write_atomically
from cpc_speech.tracking.records import RunRecord
from cpc_speech.tracking.tracker import Tracker
from cpc_speech.validation.abx import Abx
from cpc_speech.validation.baselines import baselines
from cpc_speech.validation.probes.probe import Probes

log = logging.getLogger("cpc")


def _publish(
    name: str, summary: dict[str, Any], config: Config, folder: Path | None, tracker: Tracker
) -> None:
    tracker.info({"model": summary["model"]})
    for place in (Path(each) for each in (folder, config.out) if each):
        place.mkdir(parents=True, exist_ok=True)
        write_atomically(place / name, json.dumps(summary, indent=2).encode())
    if folder:
        tracker.artifact(folder / name)
        log.info("Results are in %s", folder / name)


def probe(config: Config, parent: RunRecord | None) -> Job:
    source, corpus = open_source(config), open_corpus(config)
    probes = Probes(corpus, open_phones(config, corpus), config.probe)
    others = baselines(source, config.seed or 0) if config.probe.baselines else {}

    def work(folder: Path | None, tracker: Tracker) -> float:
        report = probes.score(source, others)
        for tag, image in report.figures.items():
            tracker.figure(0, tag, image)
        for tag, samples in report.audio.items():
            tracker.audio(0, tag, samples)
        scores = {f"probe.{name}": row["model"]["value"] for name, row in report.probes.items()}
        scores |= {f"decoder.{name}": error for name, error in report.decoder.items()}
        beside = {f"{s}.{name}": row[s]["value"] for name, row in report.probes.items() for s in others}
        tracker.results(scores)
        tracker.metrics(source.identity["step"], scores | beside)
        log.info("%s", _as_table(report.probes, ["model", *others]))
        summary = {"model": source.identity, "layer": config.layer, "probes": report.probes}
        _publish("probe.json", summary | {"decoder": report.decoder}, config, folder, tracker)
        return next(iter(scores.values()))

    return Job(config, work)


def _as_table(probes: dict[str, Any], sources: list[str]) -> str:
    def cells(row: dict[str, Any]) -> list[str]:
        scores = [
            "{:.1f} ({:.1f}-{:.1f})".format(*(100 * number for number in row[s].values())) for s in sources
        ]
        return [*scores, f"{100 * row['chance']:.1f}", f"{row['heard_in_pretraining']:.0%}"]

    rows = [[name, *cells(row)] for name, row in probes.items()]
    legend = "Percent, with 95% intervals over utterances. Seen: test utterances that were in pre-training."
    return f"\n{tabulate(rows, ['', *sources, 'chance', 'seen'], disable_numparse=True)}\n{legend}\n"


def abx(config: Config, parent: RunRecord | None) -> Job:
    source, corpus, seed = open_source(config), open_corpus(config), config.seed or 0
    task = Abx(corpus, None if config.abx.items else open_phones(config, corpus), config.abx, seed)
    sources = {"model": source, **(baselines(source, seed) if config.abx.baselines else {})}

    def work(folder: Path | None, tracker: Tracker) -> float:
        errors = {name: task.errors(each) for name, each in sources.items()}
        scores = {f"abx.{condition}": error for condition, error in errors["model"].items()}
        tracker.results(scores)
        tracker.metrics(source.identity["step"], scores)
        rows = [[name, *(100 * error for error in row.values())] for name, row in errors.items()]
        log.info("%s", tabulate(rows, ["error in % (chance 50)", *task.cells], floatfmt=".2f"))
        _publish(
            "abx.json",
            {"model": source.identity, "layer": config.layer, "errors": errors},
            config,
            folder,
            tracker,
        )
        return list(scores.values())[-1]

    return Job(config, work)
