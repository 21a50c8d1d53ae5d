"""`probe` and `abx`: tracked runs that score features."""

import json
import logging
from pathlib import Path
from typing import Any

from tabulate import tabulate

from cpc_speech.commands import Job
from cpc_speech.commands.shared import only, open_inputs, open_phones
from cpc_speech.configs.schema import Config
from cpc_speech.data.corpus import Corpus
from cpc_speech.data.system.files import write_atomically
from cpc_speech.tracking.records import RunRecord
from cpc_speech.tracking.tracker import Tracker
from cpc_speech.validation.abx.score import Abx
from cpc_speech.validation.figures import comparison_figure
from cpc_speech.validation.probes.probe import Probes
from cpc_speech.validation.sources.base import FeatureSource
from cpc_speech.validation.sources.baselines import baselines
from cpc_speech.validation.sources.network import NetworkSource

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


def _contenders(
    config: Config, with_baselines: bool, with_voice: bool = False
) -> tuple[Corpus, dict[str, FeatureSource], dict[str, Any]]:
    """The sources by title, and what they are. A lone one is called `model`."""
    sources, corpus = open_inputs(config)
    if len(sources) == 1:
        sources = {"model": only(sources)}
    title, first = next(iter(sources.items()))
    described = {"model": first.identity, "layer": first.identity["layer"]}
    described["sources"] = {name: source.identity for name, source in sources.items()}
    # The default layer of such a model says little about the speaker.
    if with_voice and isinstance(first, NetworkSource) and "voice" in first.model.layers[1:]:
        sources = {title: first, f"{title} voice": first.at("voice")} | sources
    return corpus, sources | (baselines(first, config.seed or 0) if with_baselines else {}), described


def probe(config: Config, parent: RunRecord | None) -> Job:
    corpus, sources, described = _contenders(config, config.probe.baselines, with_voice=not config.layer)
    probes = Probes(corpus, open_phones(config, corpus), config.probe, config.label, config.data.cache)
    title, first = next(iter(sources.items()))
    others = {name: source for name, source in sources.items() if name != title}

    def work(folder: Path | None, tracker: Tracker) -> float:
        report = probes.score(first, others, title)
        values = {name: {s: row[s]["value"] for s in sources} for name, row in report.probes.items()}
        for tag, image in (
            report.figures | ({"Comparison": comparison_figure(values)} if values else {})
        ).items():
            tracker.figure(0, tag, image)
        for tag, samples in report.audio.items():
            tracker.audio(0, tag, samples)
        scores = {f"probe.{name}": row[title] for name, row in values.items()}
        scores |= {f"decoder.{name}": error for name, error in report.decoder.items()}
        beside = {f"{s}.{name}": row[s] for name, row in values.items() for s in others}
        tracker.results(scores)
        tracker.metrics(first.identity.get("step", 0), scores | beside)
        log.info("%s", _as_table(report.probes, list(sources)))
        _publish(
            "probe.json",
            described | {"probes": report.probes, "decoder": report.decoder},
            config,
            folder,
            tracker,
        )
        return scores["probe.label"] if config.label else next(iter(scores.values()))

    return Job(config, work)


def _as_table(probes: dict[str, Any], sources: list[str]) -> str:
    def cell(score: dict[str, float]) -> str:
        return "{:.1f} ({:.1f}-{:.1f})".format(*(100 * number for number in score.values()))

    rows = [[source, *(cell(row[source]) for row in probes.values())] for source in sources]
    rows.append(["chance", *(f"{100 * row['chance']:.1f}" for row in probes.values())])
    for count in ("classes", "fit_examples", "test_examples", "test_utterances", "test_speakers"):
        rows.append(
            [count.replace("_", " "), *(f"{row[count]:,}" if count in row else "" for row in probes.values())]
        )
    rows.append(["seen in pre-training", *(f"{row['heard_in_pretraining']:.0%}" for row in probes.values())])
    table = tabulate(rows, ["", *(name.replace("_", "\n") for name in probes)], disable_numparse=True)
    return f"\n{table}\nPercent, with 95% intervals over utterances. Seen: by the first model.\n"


def abx(config: Config, parent: RunRecord | None) -> Job:
    corpus, sources, described = _contenders(config, config.abx.baselines)
    phones = None if config.abx.items else open_phones(config, corpus)
    task = Abx(corpus, phones, config.abx, config.seed or 0, config.data.cache)

    def work(folder: Path | None, tracker: Tracker) -> float:
        errors = {name: task.errors(source) for name, source in sources.items()}
        first = next(iter(errors.values()))
        scores = {f"abx.{condition}": error for condition, error in first.items()}
        tracker.results(scores)
        tracker.metrics(described["model"].get("step", 0), scores)
        if len(errors) > 1:
            by_condition = {f"error {c}": {name: row[c] for name, row in errors.items()} for c in first}
            tracker.figure(0, "Comparison", comparison_figure(by_condition))
        rows = [[name, *(100 * error for error in row.values())] for name, row in errors.items()]
        log.info("%s", tabulate(rows, ["error in % (chance 50)", *first], floatfmt=".2f"))
        log.info(
            "From %s", ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in task.counts.items())
        )
        _publish("abx.json", described | {"errors": errors, "counts": task.counts}, config, folder, tracker)
        return list(scores.values())[-1]

    return Job(config, work)
