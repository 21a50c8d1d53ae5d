"""Quality through the real commands. Give `--train`, so that the speakers judged are new to the model.

A contender is a recipe and settings in one argument, such as "paper max_minutes=5", or a
checkpoint, such as "checkpoint=pretrained". Results are appended to a JSON Lines file, which
`--plot` draws against training time.
"""

import argparse
import json
import os
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.common import cpc, newest_run, read_json
from cpc_speech.configs.resolve import RECIPES
from cpc_speech.data.corpus import load_corpus
from cpc_speech.validation.probes.verification import equal_error_rate

MEASURES = {"within": "ABX within", "across": "ABX across", "phone": "phone accuracy", "eer": "EER"}


def plain_cosine_eer(corpus: str, checkpoint: str) -> float:
    """Of `embed`'s vectors, over all pairs of two speakers and all pairs of one from two recordings."""
    table = load_corpus(corpus).table
    with tempfile.TemporaryDirectory() as out:
        cpc("embed", f"corpus={corpus}", checkpoint, f"out={out}")
        vectors = np.stack([np.load(f"{out}/{name}.npy") for name in table.id])
    i, j = np.triu_indices(len(table), 1)
    same, cosines = table.speaker[i] == table.speaker[j], (vectors @ vectors.T)[i, j]
    order = cosines.argsort()
    return equal_error_rate(
        cosines[order], same[order], (~same | (table.recording[i] != table.recording[j]))[order]
    )


def score(contender: str, options: argparse.Namespace) -> dict:
    logs, words = f"log_dir={options.logs}", contender.split()
    row = {"name": next((word for word in words if word in RECIPES), "default"), "words": contender}
    if not contender.startswith("checkpoint="):
        cpc("train", *words, f"corpus=[{', '.join(options.train or [options.corpus])}]", logs)
        words = [f"checkpoint={newest_run(options.logs)}"]
        row["minutes"] = read_json(newest_run(options.logs) / "config.json")["max_minutes"]
    judged = [*words, f"corpus={options.corpus}", f"phones={options.phones}", logs]
    found = {}
    if options.abx:
        cpc("abx", *judged)
        found = read_json(newest_run(options.logs) / "abx.json")["errors"]["model"]
    cpc("probe", *judged, "probe.baselines=false")
    found["phone"] = read_json(newest_run(options.logs) / "probe.json")["probes"]["phone"]["model"]["value"]
    found["eer"] = plain_cosine_eer(options.corpus, words[0])
    return row | {name: round(100 * value, 1) for name, value in found.items()}


def plot(rows: list[dict], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((12, 3.2), dpi=85, layout="constrained")
    for axes, (measure, title) in zip(figure.subplots(1, len(MEASURES)), MEASURES.items(), strict=True):
        scores = defaultdict(lambda: defaultdict(list))
        for row in rows:
            scores[row["name"] if row.get("minutes") else row["words"]][row.get("minutes")].append(
                row.get(measure, np.nan)
            )
        for number, (name, by_minutes) in enumerate(scores.items()):
            if None in by_minutes:
                axes.axhline(np.mean(by_minutes[None]), color=f"C{number}", linestyle=":", label=name)
            else:
                minutes = sorted(by_minutes)
                axes.plot(minutes, [np.mean(by_minutes[m]) for m in minutes], f"C{number}o-", label=name)
        axes.set(title=f"{title}, %", xscale="log", xlabel="minutes of training")
        ticks = sorted({row["minutes"] for row in rows if row.get("minutes")})
        axes.set_xticks(ticks, map("{:g}".format, ticks))
        axes.minorticks_off()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=os.path.abspath, help="to judge on")
    parser.add_argument("phones", type=os.path.abspath)
    parser.add_argument("contenders", nargs="*")
    parser.add_argument(
        "--train", action="append", type=os.path.abspath, help="a corpus to train on; default: corpus itself"
    )
    parser.add_argument("--half", type=int, choices=[0, 1], help="use only this half of corpus's speakers")
    parser.add_argument("--abx", action="store_true")
    parser.add_argument("--baselines", action="store_true", help="also score MFCC, plain and standardised")
    parser.add_argument("--logs", type=lambda path: Path(path).absolute(), default="logs/quality")
    parser.add_argument("--plot", type=Path, help="draw all results so far to this file")
    options = parser.parse_intermixed_args()
    options.logs.mkdir(parents=True, exist_ok=True)
    if options.half is not None:
        table, listing = load_corpus(options.corpus).table, options.logs / f"half-{options.half}.txt"
        listing.write_text(
            "\n".join(table.file[np.isin(table.speaker.tolist(), table.speakers[options.half :: 2])])
        )
        options.corpus = str(listing)
    for contender in (
        options.contenders + ["checkpoint=mfcc", "checkpoint=standardised_mfcc"] * options.baselines
    ):
        print(line := json.dumps(score(contender, options)), flush=True)
        with (options.logs / "results.jsonl").open("a") as results:
            print(line, file=results)
    if options.plot:
        plot(list(map(json.loads, (options.logs / "results.jsonl").read_text().splitlines())), options.plot)


if __name__ == "__main__":
    main()
