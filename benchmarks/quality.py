"""Quality against training time: train each contender with the real command, then probe it.

A contender is a recipe and settings in one argument, such as "paper max_minutes=5", or the id
of a run under `--logs` that is trained already. Results are
appended to a JSON Lines file, from which `--plot` draws each name's mean over its seeds.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.common import cpc, newest_run, read_json, step_times
from cpc_speech.configs.data import DataSettings
from cpc_speech.configs.resolve import RECIPES, check, read_words
from cpc_speech.data.corpus import load_corpus

PROBES = {"speaker": "speaker", "speaker_recording": "speaker, held-out recordings", "phone": "phone"}
BASELINES = ("untrained", "logmel", "mfcc")


def half_of(corpus: str, half: int, logs: Path) -> Path:
    """A list of every second speaker's files."""
    table = load_corpus(str(Path(corpus).absolute()), None, DataSettings()).table
    path = logs / f"half-{half}.txt"
    path.write_text("\n".join(table.file[np.isin(table.speaker.tolist(), table.speakers[half::2])]))
    return path


def score(contender: str, source: list[str], logs: Path, abx: bool, baselines: bool) -> list[dict]:
    if contender.isdigit():
        run = logs / contender
    else:
        cpc("train", *(word for word in contender.split() if word != "default"), *source)
        run = newest_run(logs)
    usage = [*source, f"checkpoint={run}", f"probe.baselines={baselines}", f"abx.baselines={baselines}"]
    cpc("probe", *usage)
    probes = read_json(newest_run(logs) / "probe.json")["probes"]
    errors = defaultdict(dict)
    if abx:
        cpc("abx", *usage)
        errors = read_json(newest_run(logs) / "abx.json")["errors"]

    def figures(features: str) -> dict:
        found = {name: probes[name][features]["value"] for name in [*PROBES, "verification_eer"]}
        found |= {f"abx_{condition}": error for condition, error in errors[features].items()}
        return {name: round(100 * value, 1) for name, value in found.items()}

    config = read_json(run / "config.json")
    name = next(
        (recipe for recipe in RECIPES if check(read_words([recipe])).model.model_dump() == config["model"]),
        "default",
    )
    times = step_times(run).values()
    minutes = config["max_minutes"] or round((max(times) - min(times)).total_seconds() / 60, 1)
    facts = {"minutes": minutes, "steps": read_json(run / "info.json")["step"]}
    rows = [{"name": name, "words": contender, "run": int(run.name)} | facts | figures("model")]
    return rows + [{"name": name} | figures(name) for name in BASELINES if baselines]


def plot(rows: list[dict], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((11, 3.4), dpi=90, layout="constrained")
    for axes, (probe, title) in zip(figure.subplots(1, len(PROBES)), PROBES.items(), strict=True):
        scores = defaultdict(lambda: defaultdict(list))
        for row in rows:
            scores[row["name"]][row.get("minutes")].append(row[probe])
        for name, by_minutes in sorted(scores.items()):
            if name in BASELINES:
                style = {"untrained": "--", "logmel": ":", "mfcc": "-."}[name]
                axes.axhline(
                    np.mean(by_minutes[None]), color="grey", linestyle=style, linewidth=1, label=name
                )
            else:
                minutes = sorted(by_minutes)
                axes.plot(minutes, [np.mean(by_minutes[m]) for m in minutes], "o-", label=name)
        axes.set(title=title, xscale="log", xlabel="minutes of training", ylabel="accuracy per frame, %")
        ticks = sorted({row["minutes"] for row in rows if row.get("minutes")})
        axes.set_xticks(ticks, map("{:g}".format, ticks))
        axes.minorticks_off()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("phones")
    parser.add_argument("contenders", nargs="*")
    parser.add_argument("--half", type=int, choices=[0, 1], help="use only this half of the speakers")
    parser.add_argument("--abx", action="store_true")
    parser.add_argument("--baselines", action="store_true", help="score them beside the first contender")
    parser.add_argument("--logs", type=Path, default=Path("logs/quality"), help="runs, and results.jsonl")
    parser.add_argument("--plot", type=Path, help="draw all results so far to this file")
    options = parser.parse_intermixed_args()
    logs = options.logs.absolute()
    logs.mkdir(parents=True, exist_ok=True)
    corpus = (
        Path(options.corpus).absolute()
        if options.half is None
        else half_of(options.corpus, options.half, logs)
    )
    source = [f"corpus={corpus}", f"phones={Path(options.phones).absolute()}", f"log_dir={logs}"]
    for number, contender in enumerate(options.contenders):
        for row in score(contender, source, logs, options.abx, options.baselines and not number):
            print(json.dumps(row), flush=True)
            with (logs / "results.jsonl").open("a") as results:
                print(json.dumps(row), file=results)
    if options.plot:
        plot(list(map(json.loads, (logs / "results.jsonl").read_text().splitlines())), options.plot)


if __name__ == "__main__":
    main()
