"""Validation during training: the same held-out windows and negatives every time."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from cpc_speech.configs.schema import ValidationSettings
from cpc_speech.data.corpus import BadFiles
from cpc_speech.data.plan import WindowShape
from cpc_speech.data.sample import FRAMES_PER_WINDOW, Sample, sample_windows
from cpc_speech.data.split import hold_out
from cpc_speech.data.table import Table
from cpc_speech.model.cpc import CPC
from cpc_speech.model.errors import InputError
from cpc_speech.model.infonce import Contrastive, InfoNCE
from cpc_speech.model.layers.frontend import LogMel
from cpc_speech.model.objective import Inputs, Objective, add_up, as_metrics
from cpc_speech.validation.figures import Clip
from cpc_speech.validation.health import effective_rank
from cpc_speech.validation.probes.linear import classify

CLIPS = 2
MAX_EMBEDDINGS = 256


@dataclass(frozen=True)
class Report:
    metrics: dict[str, float]
    embeddings: np.ndarray  # the mean features of held-out windows
    speakers: np.ndarray

    def describe(self) -> str:
        f, parts = self.metrics, []
        for name, style in (("loss", ".3f"), ("accuracy", ".1%")):
            if f"{name}.valid" in f:
                chance = f.get(f"{name}.valid_chance")
                parts.append(
                    f"{name} {f[f'{name}.valid']:{style}}" + (f" (chance {chance:{style}})" if chance else "")
                )
        text = ", ".join(parts)
        if "speaker.accuracy" not in f:
            return text
        baselines = f"chance {f['speaker.chance']:.1%}, log-mel {f['speaker.logmel']:.1%}"
        return f"{text}, speaker per frame {f['speaker.accuracy']:.1%} ({baselines})"


def _frames(model: CPC, sample: Sample) -> np.ndarray:
    return sample.frames([model(batch[0].to(model.device), "context") for batch in sample.batches])


class Validator:
    def __init__(
        self,
        train: Table,
        valid: Table,
        shape: WindowShape,
        settings: ValidationSettings,
        by_speaker: bool,
        bad_files: BadFiles,
    ) -> None:
        self.settings = settings
        known = set(train.speakers)
        if len(known & set(valid.speakers)) < 2 <= len(valid.speakers):
            # The held-out speakers are new, so the classifier learns them from half of their audio.
            train, valid = hold_out(valid, one_in=2)
            known = set(train.speakers)
        self.held_out = sample_windows([valid], shape, settings.windows, by_speaker)
        self.names = [name for name in dict.fromkeys(self.held_out.speakers.tolist()) if name in known]
        self.names = self.names[: settings.speakers]
        self.fitting = None
        if len(self.names) > 1:
            each = -(-2 * settings.windows // len(self.names))
            self.fitting = sample_windows([train[train.speaker == name] for name in self.names], shape, each)
            bad_files.add(self.fitting.files)
        elif settings.best == "speaker.accuracy":
            raise InputError("validation.best=speaker.accuracy needs held-out audio of at least two speakers")
        bad_files.add(self.held_out.files)

    def __call__(self, objective: Objective, autocast: Callable[[], AbstractContextManager[Any]]) -> Report:
        """The negatives follow from torch's seed, which the caller sets."""
        device, model, was_training = objective.model.device, objective.model, objective.training
        objective.eval()
        with torch.no_grad(), autocast():
            totals = [objective(Inputs(*(x.to(device) for x in batch))) for batch in self.held_out.batches]
            frames = _frames(model, self.held_out)
            fit_frames = _frames(model, self.fitting) if self.fitting else frames
        objective.train(was_training)

        metrics = as_metrics(add_up(totals), "valid")
        if len(frames) > 1 and np.isfinite(frames).all():
            metrics["features.effective_rank"] = effective_rank(torch.from_numpy(frames))
        if self.fitting:
            metrics |= {
                "speaker.accuracy": self._accuracy(fit_frames, frames),
                "speaker.chance": 1 / len(self.names),
                "speaker.logmel": self._log_mel_accuracy,
            }
        return Report(metrics, frames.mean(1)[:MAX_EMBEDDINGS], self.held_out.speakers[:MAX_EMBEDDINGS])

    def _accuracy(self, fit_frames: np.ndarray, frames: np.ndarray) -> float:
        assert self.fitting
        if not np.isfinite(fit_frames).all():
            return np.nan
        scored = np.isin(self.held_out.speakers, self.names)
        dim, labels = frames.shape[2], self.fitting.speakers.repeat(FRAMES_PER_WINDOW)
        predictions = classify(fit_frames.reshape(-1, dim), labels, frames[scored].reshape(-1, dim))
        return float((predictions == self.held_out.speakers[scored].repeat(FRAMES_PER_WINDOW)).mean())

    @cached_property
    def _log_mel_accuracy(self) -> float:
        assert self.fitting
        mel = LogMel()
        return self._accuracy(
            *(s.frames([mel(b[0]) for b in s.batches]) for s in (self.fitting, self.held_out))
        )

    @torch.no_grad()
    def clips(self, objective: Objective) -> list[Clip]:
        """The first held-out windows, with how well each step ahead is told from the clip's others."""
        if not isinstance(objective, Contrastive):
            return []
        model, loss, was_training = objective.model, objective.losses["main"], objective.training
        assert isinstance(loss, InfoNCE)
        objective.eval()
        clips = []
        for clip in self.held_out.audio[:CLIPS]:
            audio = clip[None, : len(clip) // model.hop * model.hop]
            codes = model.encode(audio.to(model.device))
            contexts, _ = model.summarise(codes, None)
            odds = (
                loss.score(loss.predictor(contexts[0]), loss.project(codes[0])[:, None])[0]
                .softmax(2)
                .cpu()
                .numpy()
            )
            scores = np.full(odds.shape[:2], np.nan)
            for step, table in enumerate(odds):
                scores[step, loss.nearest + step :] = table.diagonal(loss.nearest + step)
            features = torch.cat(contexts, 2)[0].cpu().numpy()
            clips.append(Clip(audio[0].numpy(), LogMel()(audio)[0].numpy(), features, scores))
        objective.train(was_training)
        return clips
