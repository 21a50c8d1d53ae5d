"""What a linear classifier finds in a model's features, beside baselines."""

import logging
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cpc_speech.configs.commands import ProbeSettings
from cpc_speech.configs.data import DataSettings
from cpc_speech.data.corpus import Corpus
from cpc_speech.data.phones import Alignments
from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import FRAME, SAMPLE_RATE
from cpc_speech.validation.baseline_cache import cached_baseline_scores
from cpc_speech.validation.figures import confusion_figure, panels_figure, tsne_figure
from cpc_speech.validation.probes.decoder import Decoder, reconstruction_errors, to_audio
from cpc_speech.validation.probes.features import Features, compute_features, utterance_of_frames
from cpc_speech.validation.probes.splits import ONE_IN
from cpc_speech.validation.probes.tasks import plan_tasks
from cpc_speech.validation.probes.verification import make_trials, read_trials
from cpc_speech.validation.sources.base import FeatureSource, sampled_frames
from cpc_speech.validation.sources.baselines import LogMelFeatures
from cpc_speech.validation.sources.layers import JoinedLayers, OneLayer
from cpc_speech.validation.sources.network import NetworkSource

log = logging.getLogger("cpc")

TSNE_SPEAKERS = 40
TSNE_UTTERANCES = 1000
CLIPS = 2  # that the decoder rebuilds
CLIP_SAMPLES = 4 * SAMPLE_RATE
EER = "verification_eer"


@dataclass
class Report:
    probes: dict[str, Any]  # by probe, then by source
    decoder: dict[str, float] = field(default_factory=dict)
    figures: dict[str, np.ndarray] = field(default_factory=dict)
    audio: dict[str, np.ndarray] = field(default_factory=dict)


class Probes:
    """The probes that one corpus allows, on which any number of sources can be scored."""

    def __init__(
        self,
        corpus: Corpus,
        phones: Alignments | None = None,
        settings: ProbeSettings | None = None,
        label: str | None = None,
        cache: Path | None = None,
    ) -> None:
        self.cache = cache or DataSettings().cache
        settings = settings or ProbeSettings()
        self.corpus = corpus
        self.settings = settings
        self.joined: dict[JoinedLayers, Features] = {}  # the latest layers that were computed together
        table = corpus.table
        self.wanted = sampled_frames(table, settings.max_frames)
        self.tasks = plan_tasks(table, self.wanted, phones, settings, label)
        self.trials = read_trials(Path(settings.trials), table) if settings.trials else make_trials(table)
        if not (self.tasks or self.trials or settings.decoder_steps):
            raise InputError(
                "nothing to probe: give phones, or a corpus with two speakers and several utterances each"
            )
        if self.trials and settings.shuffle_labels:
            np.random.default_rng(0).shuffle(self.trials.same)

    def score(
        self, model: FeatureSource, beside: Mapping[str, FeatureSource] | None = None, title: str = "model"
    ) -> Report:
        """Figures and the decoder are of `model` alone."""
        report = Report(self._counts(model))
        for name, scores in self._scores(model, report).items():
            report.probes[name][title] = scores
        task = self.corpus.table.fingerprint(), self.wanted, self.tasks, self.trials
        for other, source in (beside or {}).items():
            by_probe = cached_baseline_scores(self.cache, source, task, partial(self._scores, source))
            for name, scores in by_probe.items():
                report.probes[name][other] = scores
        return report

    def _counts(self, model: FeatureSource) -> dict[str, Any]:
        """For each probe, its chance level and how much audio stands behind it."""
        table = self.corpus.table
        rows = {}  # that each probe tests on
        counts: dict[str, Any] = {}
        for name, task in self.tasks.items():
            rows[name] = np.unique(task.utterance[task.test])
            counts[name] = {"chance": task.chance, "classes": len(np.unique(task.labels[task.fit]))}
            counts[name] |= {"fit_examples": int(task.fit.sum()), "test_examples": int(task.test.sum())}
        if self.trials:
            rows[EER] = np.unique(self.trials.pairs)
            counts[EER] = {"chance": 0.5, "test_examples": len(self.trials.same)}
        seen = table.is_among(model.seen)
        for name, tested in rows.items():
            counts[name] |= {"test_utterances": len(tested), "test_speakers": len(table[tested].speakers)}
            counts[name]["heard_in_pretraining"] = float(seen[tested].mean())
        return counts

    def _scores(self, source: FeatureSource, report: Report | None = None) -> dict[str, Any]:
        log.info("Probing %s", source.title)
        features = self._features(source)
        scores = {}
        for name, task in self.tasks.items():
            score, truth, predictions = task.score(features)
            scores[name] = score._asdict()
            if report and (name == "label" or not task.pooled):
                report.figures[f"Confusion/{name}"] = confusion_figure(truth, predictions, task.names, name)
        if self.trials:
            scores[EER] = self.trials.score(features.pooled)._asdict()
        if report:
            report.figures["TSNE"] = self._draw_speakers(features)
            if self.settings.decoder_steps:
                self._decode(source, features, report)
        return scores

    def _features(self, source: FeatureSource) -> Features:
        if not isinstance(source, OneLayer):
            return compute_features(source, self.corpus.table, self.wanted, self.corpus.bad_files)
        if source.joined not in self.joined:
            self.joined.clear()
            self.joined[source.joined] = self._features_on_disk(source.joined.source)
        return self.joined[source.joined].columns(source.columns)

    def _features_on_disk(self, source: FeatureSource) -> Features:
        self.cache.mkdir(parents=True, exist_ok=True)
        needed = sum(map(len, self.wanted)) * source.dim * np.dtype(np.float32).itemsize
        if needed > shutil.disk_usage(self.cache).free:
            raise InputError(
                f"probe needs {needed / 1e9:.1f} GB in {self.cache}, more than is free. Set data.cache_dir"
            )
        with tempfile.TemporaryFile(dir=self.cache) as scratch:  # its mapping outlives it
            return compute_features(source, self.corpus.table, self.wanted, self.corpus.bad_files, scratch)

    def _draw_speakers(self, features: Features) -> np.ndarray:
        speakers = self.corpus.table.speaker
        shown = {"", *self.corpus.table.speakers[:TSNE_SPEAKERS]}
        rows = np.flatnonzero(np.isfinite(features.pooled).all(1) & [name in shown for name in speakers])
        rows = np.random.default_rng(0).permutation(rows)[:TSNE_UTTERANCES]
        return tsne_figure(features.pooled[rows], speakers[rows], "mean features of each utterance")

    def _decode(self, model: FeatureSource, features: Features, report: Report) -> None:
        """Fit a decoder from features to log-mels, and add its errors and a few clips to `report`."""
        mel = NetworkSource(LogMelFeatures())
        targets = self._features(mel).frames
        utterance = utterance_of_frames(self.wanted)
        readable = np.isfinite(features.frames).all(1)
        held_out = utterance % ONE_IN == 1
        fit = readable & ~held_out
        test = readable & held_out
        if not test.any() or not fit.any():
            raise InputError("probe.decoder_steps needs at least two utterances")
        decoder = Decoder(features.frames[fit], targets[fit], self.settings.decoder_steps)

        for number, row in enumerate(np.unique(utterance[test])[:CLIPS]):
            audio = self.corpus.table.read(row, 0, CLIP_SAMPLES)
            rebuilt = decoder(self._all_frames(model, row)[: len(audio) // FRAME])
            panels = {"original": mel.features(audio).T, "rebuilt from the features": rebuilt.T}
            report.figures[f"Decoder/{number}"] = panels_figure(panels, len(audio) / SAMPLE_RATE)
            report.audio[f"Decoder/{number}_original"] = audio
            report.audio[f"Decoder/{number}_rebuilt"] = to_audio(rebuilt)
        report.decoder = reconstruction_errors(decoder(features.frames[test]), targets[test])
        log.info(
            "Decoder on held-out utterances: L1 %.3f, spectral convergence %.3f", *report.decoder.values()
        )

    def _all_frames(self, source: FeatureSource, row: int) -> np.ndarray:
        only_row = self.corpus.table[[row]]
        [(_, blocks)] = source.map(lambda _, blocks: list(blocks), only_row, self.corpus.bad_files)
        return np.concatenate(blocks)
