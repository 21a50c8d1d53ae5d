"""`probe`: what a linear classifier finds in a model's features, beside baselines."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from cpc_speech.commands import Job
from cpc_speech.commands.shared import describe_model, open_corpus, open_model, open_phones, write_summary
from cpc_speech.configs.schema import Config
from cpc_speech.data.corpus import Corpus
from cpc_speech.model.errors import InputError
from cpc_speech.model.features import Extractor
from cpc_speech.model.settings import SAMPLE_RATE, Layer
from cpc_speech.tracking.records import RunRecord
from cpc_speech.tracking.tracker import Tracker
from cpc_speech.validation.baselines import LogMelFeatures, baselines
from cpc_speech.validation.decoder import Decoder, reconstruction_errors, to_audio
from cpc_speech.validation.features import sampled_frames
from cpc_speech.validation.figures import confusion_figure, panels_figure, tsne_figure
from cpc_speech.validation.probes import ONE_IN, Features, compute_features, plan_tasks
from cpc_speech.validation.verification import make_trials, read_trials

log = logging.getLogger("cpc")

TSNE_SPEAKERS, TSNE_UTTERANCES = 40, 1000
CLIPS, CLIP_SAMPLES = 2, 4 * SAMPLE_RATE
EER = "verification_eer"


def prepare(config: Config, parent: RunRecord | None) -> Job:
    config = config.model_copy(update={"seed": config.seed or 0})
    file, corpus, settings = open_model(config), open_corpus(config), config.probe
    table, model = corpus.table, file.learner.model
    wanted = sampled_frames(table, settings.max_frames)
    tasks = plan_tasks(table, wanted, open_phones(config, corpus), settings)
    trials = read_trials(Path(settings.trials), table) if settings.trials else make_trials(table)
    if not (tasks or trials or settings.decoder_steps):
        raise InputError(
            "nothing to probe: give phones, or a corpus with two speakers and several utterances each"
        )
    if trials and settings.shuffle_labels:
        np.random.default_rng(0).shuffle(trials.same)

    heard = np.isin(table.keys(), file.seen)
    tested = {name: (task.chance, np.unique(task.utterance[task.test])) for name, task in tasks.items()}
    if trials:
        tested[EER] = 0.5, np.unique(trials.pairs)
    report: dict[str, Any] = {
        name: {
            "chance": chance,
            "test_utterances": len(rows),
            "heard_in_pretraining": float(heard[rows].mean()),
        }
        for name, (chance, rows) in tested.items()
    }
    extractors: dict[str, Extractor] = {"model": model}
    if settings.baselines:
        extractors |= baselines(model, config.seed or 0)

    def work(tracker: Tracker) -> float | None:
        tracker.info["model"] = describe_model(file)
        decoded = {}
        for source, extractor in extractors.items():
            log.info("Probing %s", f"{file.path} (step {file.step})" if source == "model" else source)
            features = compute_features(extractor, config.layer, table, wanted, corpus.bad_files)
            for name, task in tasks.items():
                score, truth, guesses = task.score(features)
                report[name][source] = score._asdict()
                if source == "model" and not task.pooled:
                    tracker.figure(0, f"Confusion/{name}", confusion_figure(truth, guesses, task.names, name))
            if trials:
                report[EER][source] = trials.score(features.pooled)._asdict()
            if source == "model":
                _draw_speakers(tracker, features, corpus)
                if settings.decoder_steps:
                    decoded = _decode(
                        tracker, model, config.layer, features, corpus, wanted, settings.decoder_steps
                    )

        scores = {f"probe.{name}": row["model"]["value"] for name, row in report.items()}
        scores |= {f"decoder.{name}": error for name, error in decoded.items()}
        tracker.set_results(scores)
        others = {
            f"{s}.{name}": row[s]["value"] for name, row in report.items() for s in list(extractors)[1:]
        }
        tracker.metrics(file.step, scores | others)
        summary = {
            "model": tracker.info["model"],
            "layer": config.layer,
            "probes": report,
            "decoder": decoded,
        }
        write_summary("probe.json", summary, tracker.folder, config.out)
        log.info(
            "%s\nResults are in %s: probe.json and figures",
            _as_table(report, list(extractors)),
            tracker.folder,
        )
        return next(iter(scores.values()))

    return Job(config, work)


def _as_table(report: dict[str, Any], sources: list[str]) -> str:
    def cell(score: dict[str, float]) -> str:
        return "{:.1f} ({:.1f}-{:.1f})".format(*(100 * number for number in score.values()))

    rows = [
        [
            name,
            *(cell(row[s]) for s in sources),
            f"{100 * row['chance']:.1f}",
            f"{row['heard_in_pretraining']:.0%}",
        ]
        for name, row in report.items()
    ]
    legend = "Percent, with 95% intervals over utterances. Heard: test utterances that were in pre-training."
    return f"\n{tabulate(rows, ['', *sources, 'chance', 'heard'], disable_numparse=True)}\n{legend}\n"


def _draw_speakers(tracker: Tracker, features: Features, corpus: Corpus) -> None:
    speakers, shown = corpus.table.speaker, {"", *corpus.table.speakers[:TSNE_SPEAKERS]}
    rows = np.flatnonzero(np.isfinite(features.pooled).all(1) & [name in shown for name in speakers])
    rows = np.random.default_rng(0).permutation(rows)[:TSNE_UTTERANCES]
    tracker.figure(
        0, "TSNE", tsne_figure(features.pooled[rows], speakers[rows], "mean features of each utterance")
    )


def _decode(
    tracker: Tracker,
    model: Extractor,
    layer: Layer,
    features: Features,
    corpus: Corpus,
    wanted: list[np.ndarray],
    steps: int,
) -> dict[str, float]:
    table, mel = corpus.table, LogMelFeatures()
    targets = compute_features(mel, layer, table, wanted, corpus.bad_files).frames
    utterance = np.arange(len(table)).repeat([len(frames) for frames in wanted])
    readable, held = np.isfinite(features.frames).all(1), utterance % ONE_IN == 1
    fit, test = readable & ~held, readable & held
    if not test.any() or not fit.any():
        raise InputError("probe.decoder_steps needs at least two utterances")
    decoder = Decoder(features.frames[fit], targets[fit], steps)
    for number, row in enumerate(np.unique(utterance[test])[:CLIPS]):
        audio = table.read(row, 0, CLIP_SAMPLES)
        rebuilt = decoder(model.features(audio, layer=layer))
        panels = {"original": mel.features(audio).T, "rebuilt from the features": rebuilt.T}
        tracker.figure(0, f"Decoder/{number}", panels_figure(panels, len(audio) / SAMPLE_RATE))
        tracker.mirror("audio", 0, f"Decoder/{number}_original", audio)
        tracker.mirror("audio", 0, f"Decoder/{number}_rebuilt", to_audio(rebuilt))
    errors = reconstruction_errors(decoder(features.frames[test]), targets[test])
    log.info("Decoder on held-out utterances: L1 %.3f, spectral convergence %.3f", *errors.values())
    return errors
