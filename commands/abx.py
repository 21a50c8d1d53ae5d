"""`abx`: within- and across-speaker ABX error."""

import logging
from pathlib import Path

from tabulate import tabulate

from cpc_speech.commands import Job
from cpc_speech.commands.shared import describe_model, open_corpus, open_model, open_phones, write_summary
from cpc_speech.configs.schema import Config
from cpc_speech.model.errors import InputError
from cpc_speech.tracking.records import RunRecord
from cpc_speech.tracking.tracker import Tracker
from cpc_speech.validation.abx import abx_errors, make_cells, make_items, read_items
from cpc_speech.validation.baselines import baselines

log = logging.getLogger("cpc")


def prepare(config: Config, parent: RunRecord | None) -> Job:
    seed = config.seed or 0
    file, corpus = open_model(config), open_corpus(config)
    if config.abx.items:
        items = read_items(Path(config.abx.items), corpus.table)
    elif phones := open_phones(config, corpus):
        items = make_items(phones, corpus.table)
    else:
        raise InputError("abx needs phones=<alignments> or abx.items=<ZeroSpeech .item file>")
    if not (cells := make_cells(items, config.abx, seed)):
        raise InputError(
            f"the {len(items)} items give no ABX triple: no speaker has two phones in one context"
        )
    model = file.learner.model
    extractors = {"model": model, **(baselines(model, seed) if config.abx.baselines else {})}

    def work(tracker: Tracker) -> float:
        tracker.info["model"] = describe_model(file)
        log.info("Scoring %s (step %d) on %d items", file.path, file.step, len(items))
        errors = {
            name: abx_errors(each, config.layer, corpus, items, cells) for name, each in extractors.items()
        }
        scores = {f"abx.{condition}": error for condition, error in errors["model"].items()}
        tracker.set_results(scores)
        tracker.metrics(file.step, scores)
        summary = {"model": tracker.info["model"], "layer": config.layer, "errors": errors}
        write_summary("abx.json", summary, tracker.folder, config.out)
        rows = [[name, *(100 * error for error in row.values())] for name, row in errors.items()]
        table = tabulate(rows, ["error in % (chance 50)", *cells], floatfmt=".2f")
        log.info("%s\nResults are in %s", table, tracker.folder / "abx.json")
        return list(scores.values())[-1]

    return Job(config.model_copy(update={"seed": seed}), work)
