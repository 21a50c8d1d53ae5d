"""Train, extract and score with `scorer.py`. With `--train`, the speakers judged are new to the model.

A contender is a recipe and settings in one argument, such as "paper max_minutes=5", or a
checkpoint, such as "checkpoint=pretrained" or "checkpoint=hf:NAME layer=6".
Results are appended to a JSON Lines file, which `--plot` draws against the hours of audio heard.
"""

import argparse
import json
import os
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks import scorer
from benchmarks.common import cpc, newest_run, read_json
from cpc_speech.configs.sources import RECIPES
from cpc_speech.data.corpus import load_corpus
from cpc_speech.model.settings import SAMPLE_RATE

MEASURES = {
    "abx_within": "ABX within",
    "abx_across": "ABX across",
    "phone": "phone accuracy",
    "speaker": "speaker accuracy",
    "eer": "EER",
}
NO_EMBEDDING = "checkpoint=standardised_mfcc"  # its mean over an utterance is zero


def score_checkpoint(words: list[str], options: argparse.Namespace) -> dict[str, float]:
    judged = set(load_corpus(options.corpus).table.id)
    alignments = {name: row for name, row in scorer.read_ctm(Path(options.phones)).items() if name in judged}
    with tempfile.TemporaryDirectory() as scratch:
        features = Path(scratch, "features")
        embeddings = None if NO_EMBEDDING in words or options.no_eer else Path(scratch, "embeddings")
        settings = [*words, f"corpus={options.corpus}", f"log_dir={options.logs}"]
        cpc("extract", *settings, f"out={features}")
        if embeddings:
            cpc("embed", *settings, f"out={embeddings}")
        return scorer.score(alignments, features, embeddings, options.abx, options.speaker)


def hours_heard(place: Path) -> float:
    """By a run up to its end or to one of its checkpoints, and by the runs that it started from."""
    run = place if place.is_dir() else place.parents[1]
    config = read_json(run / "config.json")
    steps = read_json(run / "info.json")["step"] if place.is_dir() else int(place.stem.removeprefix("step-"))
    samples = steps * config["batch_size"] * config["optim"]["accumulate"] * config["data"]["window"]
    start = config["init_from"] and run.parent / config["init_from"]
    return samples / SAMPLE_RATE / 3600 + (hours_heard(start) if start and start.exists() else 0)


def score_contender(contender: str, options: argparse.Namespace) -> dict:
    words = contender.split()
    if contender.startswith("checkpoint="):
        place = Path(words[0].removeprefix("checkpoint="))
        point = (
            {"name": options.curve, "hours": hours_heard(place)} if options.curve and place.exists() else {}
        )
        return {"name": contender, "words": contender} | point | score_checkpoint(words, options)
    corpora = ", ".join(options.train or [options.corpus])
    cpc("train", *words, f"corpus=[{corpora}]", f"log_dir={options.logs}")
    run = newest_run(options.logs)
    row = {
        "name": next((word for word in words if word in RECIPES), "default"),
        "words": contender,
        "hours": hours_heard(run),
    }
    return row | score_checkpoint([f"checkpoint={run}"], options)


def plot(rows: list[dict], path: Path) -> None:
    """A curve for each name whose hours are known, and a level for every other contender."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullFormatter, ScalarFormatter

    measures = [measure for measure in MEASURES if all(measure in row for row in rows if "hours" in row)]
    figure = Figure((3 * len(measures) + 2, 3.2), dpi=85, layout="constrained")
    for axes, measure in zip(figure.subplots(1, len(measures), squeeze=False)[0], measures, strict=True):
        scores = defaultdict(lambda: defaultdict(list))
        for row in rows:
            scores[row["name"]][row.get("hours")].append(row.get(measure, np.nan))
        for number, (name, by_hours) in enumerate(scores.items()):
            if None in by_hours:
                label = name.removeprefix("checkpoint=")
                axes.axhline(np.mean(by_hours[None]), color=f"C{number}", linestyle=":", label=label)
            else:
                hours = sorted(by_hours)
                axes.plot(hours, [np.mean(by_hours[each]) for each in hours], f"C{number}o-", label=name)
        axes.set(title=f"{MEASURES[measure]}, %", xscale="log", xlabel="hours of audio heard")
        axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path)


def list_half(corpus: str, half: int, folder: Path) -> str:
    """Write a list of the files of every second speaker, and return its path."""
    table = load_corpus(corpus).table
    is_kept = np.isin(table.speaker.tolist(), table.speakers[half::2])
    listing = folder / f"half-{half}.txt"
    listing.write_text("\n".join(table.file[is_kept]))
    return str(listing)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=os.path.abspath, help="to judge on, with LibriSpeech's ids")
    parser.add_argument("phones", type=os.path.abspath, help="its alignment, a CTM file")
    parser.add_argument("contenders", nargs="*")
    parser.add_argument(
        "--train", action="append", type=os.path.abspath, help="a corpus to train on; default: corpus itself"
    )
    parser.add_argument("--half", type=int, choices=[0, 1], help="use only this half of corpus's speakers")
    parser.add_argument("--curve", help="draw these runs or checkpoints as one curve of this name")
    parser.add_argument("--abx", action="store_true")
    parser.add_argument("--speaker", action="store_true", help="probe single frames for the speaker")
    parser.add_argument("--no-eer", action="store_true")
    parser.add_argument("--baselines", action="store_true", help="also score MFCC, plain and standardised")
    parser.add_argument("--logs", type=lambda path: Path(path).absolute(), default="logs/quality")
    parser.add_argument("--plot", type=Path, help="draw all results so far to this file")
    options = parser.parse_intermixed_args()
    options.logs.mkdir(parents=True, exist_ok=True)
    if options.half is not None:
        options.corpus = list_half(options.corpus, options.half, options.logs)
    if options.baselines:
        options.contenders += ["checkpoint=mfcc", "checkpoint=standardised_mfcc"]

    results = options.logs / "results.jsonl"
    for contender in options.contenders:
        line = json.dumps(score_contender(contender, options))
        print(line, flush=True)
        with results.open("a") as file:
            print(line, file=file)
    if options.plot:
        plot([json.loads(line) for line in results.read_text().splitlines()], options.plot)


if __name__ == "__main__":
    main()
