"""`probe` and `abx`: tracked runs that score features."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tabulate import tabulate

from cpc_speech.commands import Job
from cpc_speech.commands.shared import Opened, open_inputs, open_phones
from cpc_speech.configs.schema import Config
from cpc_speech.configs.values import as_list
from cpc_speech.data.corpus import Corpus
from cpc_speech.data.system.files import write_atomically
from cpc_speech.model.settings import ALL_LAYERS
from cpc_speech.tracking.records import RunRecord
from cpc_speech.tracking.tracker import Tracker
from cpc_speech.validation.abx.score import Abx
from cpc_speech.validation.figures import comparison_figure, depth_figure
from cpc_speech.validation.probes.probe import Probes
from cpc_speech.validation.sources.base import FeatureSource
from cpc_speech.validation.sources.baselines import baselines
from cpc_speech.validation.sources.network import NetworkSource

log = logging.getLogger("cpc")

Values = dict[str, dict[str, float]]  # by measure, then by the source's title


@dataclass(frozen=True)
class Contenders:
    """What one command scores."""

    config: Config
    corpus: Corpus
    asked: dict[str, Opened]  # by title. A lone one is called `model`
    sources: dict[str, FeatureSource]  # the same, with any baselines

    def record(self, command: str, values: Values, tracker: Tracker) -> dict[str, float]:
        """A score goes by its source's title. Returns a lone model's, which are the run's own results."""
        results = {}
        for title, source in self.sources.items():
            scores = {measure: row[title] for measure, row in values.items() if title in row}
            if len(self.asked) == 1 and title in self.asked:
                named = results = {f"{command}.{measure}": score for measure, score in scores.items()}
            else:
                prefix = f"{title}.abx_" if command == "abx" else f"{title}."
                named = {prefix + measure: score for measure, score in scores.items()}
            tracker.metrics(source.identity.get("step", 0), named)
        return results

    def draw(self, values: Values, tracker: Tracker) -> None:
        if not values:
            return
        if ALL_LAYERS not in as_list(self.config.layer):
            tracker.figure(0, "Comparison", comparison_figure(values))
            return
        layers: dict[str, dict[str, str]] = {}
        for title, opened in self.asked.items():
            if opened.layer:
                layers.setdefault(opened.model, {})[opened.layer] = title
        tracker.figure(0, "Depth", depth_figure(values, layers))

    def publish(self, name: str, scores: dict[str, Any], folder: Path | None, tracker: Tracker) -> None:
        identities = {title: opened.source.identity for title, opened in self.asked.items()}
        first = next(iter(identities.values()))
        summary = {"model": first, "layer": first["layer"], "sources": identities} | scores
        tracker.info({"model": first})
        for place in (Path(each) for each in (folder, self.config.out) if each):
            place.mkdir(parents=True, exist_ok=True)
            write_atomically(place / name, json.dumps(summary, indent=2).encode())
        if folder:
            tracker.artifact(folder / name)
            log.info("Results are in %s", folder / name)


def _contenders(config: Config, with_baselines: bool, with_voice: bool = False) -> Contenders:
    opened, corpus = open_inputs(config, config.precision)
    asked = {"model": opened[0]} if len(opened) == 1 else {each.title: each for each in opened}
    sources = {}
    for title, each in asked.items():
        sources[title] = source = each.source
        # The default layer of such a model says little about the speaker.
        if with_voice and isinstance(source, NetworkSource) and "voice" in source.model.layers[1:]:
            sources[f"{title} voice"] = source.at("voice")
    if with_baselines:
        sources |= baselines(opened[0].source, config.seed or 0)
    return Contenders(config, corpus, asked, sources)


def probe(config: Config, parent: RunRecord | None) -> Job:
    contenders = _contenders(config, config.probe.baselines, with_voice=not config.layer)
    corpus = contenders.corpus
    sources = contenders.sources
    probes = Probes(corpus, open_phones(config, corpus), config.probe, config.label, config.data.cache)
    title, first = next(iter(sources.items()))
    others = {name: source for name, source in sources.items() if name != title}

    def work(folder: Path | None, tracker: Tracker) -> float:
        report = probes.score(first, others, title)
        values = {name: {s: row[s]["value"] for s in sources} for name, row in report.probes.items()}
        decoder = {f"decoder.{name}": error for name, error in report.decoder.items()}
        tracker.results(contenders.record("probe", values, tracker) | decoder)
        contenders.draw(values, tracker)
        for tag, image in report.figures.items():
            tracker.figure(0, tag, image)
        for tag, samples in report.audio.items():
            tracker.audio(0, tag, samples)
        tracker.metrics(first.identity.get("step", 0), decoder)
        log.info("%s", _as_table(report.probes, list(sources)))
        contenders.publish(
            "probe.json", {"probes": report.probes, "decoder": report.decoder}, folder, tracker
        )
        scores = {name: row[title] for name, row in values.items()} | decoder
        return scores["label"] if config.label else next(iter(scores.values()))

    return Job(config, work)


def _with_interval(value: float, low: float, high: float, decimals: int) -> str:
    return f"{100 * value:.{decimals}f} ({100 * low:.{decimals}f}-{100 * high:.{decimals}f})"


def _as_table(probes: dict[str, Any], sources: list[str]) -> str:
    rows = [
        [source, *(_with_interval(**row[source], decimals=1) for row in probes.values())]
        for source in sources
    ]
    rows.append(["chance", *(f"{100 * row['chance']:.1f}" for row in probes.values())])
    for count in ("classes", "fit_examples", "test_examples", "test_utterances", "test_speakers"):
        rows.append(
            [count.replace("_", " "), *(f"{row[count]:,}" if count in row else "" for row in probes.values())]
        )
    rows.append(["seen in pre-training", *(f"{row['heard_in_pretraining']:.0%}" for row in probes.values())])
    table = tabulate(rows, ["", *(name.replace("_", "\n") for name in probes)], disable_numparse=True)
    return f"\n{table}\nPercent, with 95% intervals over utterances. Seen: by the first model.\n"


def abx(config: Config, parent: RunRecord | None) -> Job:
    contenders = _contenders(config, config.abx.baselines)
    corpus = contenders.corpus
    phones = None if config.abx.items else open_phones(config, corpus)
    task = Abx(corpus, phones, config.abx, config.seed or 0, config.data.cache)

    def work(folder: Path | None, tracker: Tracker) -> float:
        scores = {title: task.scores(source) for title, source in contenders.sources.items()}
        first = next(iter(scores.values()))
        values = {each: {title: row[each].value for title, row in scores.items()} for each in first}
        tracker.results(contenders.record("abx", values, tracker))
        if len(scores) > 1:
            contenders.draw({f"error {condition}": row for condition, row in values.items()}, tracker)
        rows = [
            [title, *(_with_interval(*x, decimals=2) for x in row.values())] for title, row in scores.items()
        ]
        log.info("%s", tabulate(rows, ["error in % (chance 50)", *first], disable_numparse=True))
        counts = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in task.counts.items())
        log.info("With 95%% intervals over speakers. From %s", counts)
        summary = {
            "errors": {title: {c: x.value for c, x in row.items()} for title, row in scores.items()},
            "intervals": {
                title: {c: [x.low, x.high] for c, x in row.items()} for title, row in scores.items()
            },
            "counts": task.counts,
        }
        contenders.publish("abx.json", summary, folder, tracker)
        return list(first.values())[-1].value

    return Job(config, work)
