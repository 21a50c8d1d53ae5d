"""Validation during training: the same held-out windows and negatives every time."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpc_speech.configs.schema import ValidationSettings
from cpc_speech.data.corpus import BadFiles
from cpc_speech.data.loader import WindowReader
from cpc_speech.data.plan import WindowShape
from cpc_speech.data.sample import BATCH, draw_batches, sample_windows
from cpc_speech.data.table import Table
from cpc_speech.model.errors import InputError
from cpc_speech.model.layers.frontend import LogMel
from cpc_speech.model.objectives.base import Inputs, Objective, add_up, as_metrics
from cpc_speech.model.objectives.infonce import Contrastive, InfoNCE
from cpc_speech.model.objectives.refinement import Refinement
from cpc_speech.validation.figures import Clip
from cpc_speech.validation.health import effective_rank
from cpc_speech.validation.speakers import SpeakerTest, speaker_pairs

Autocast = Callable[[], AbstractContextManager[Any]]
CLIPS, RANK_BATCHES = 2, 4
MAX_EMBEDDINGS = 256


@dataclass(frozen=True)
class Report:
    metrics: dict[str, float]

    def describe(self) -> str:
        f, parts = self.metrics, []
        for name, style in (("loss", ".3f"), ("accuracy", ".1%"), ("error", ".1%")):
            if f"{name}.valid" in f:
                chance = f.get(f"{name}.valid_chance")
                parts.append(
                    f"{name} {f[f'{name}.valid']:{style}}" + (f" (chance {chance:{style}})" if chance else "")
                )
        text = ", ".join(parts)
        if "speaker.accuracy" not in f:
            return text
        baselines = f"chance {f['speaker.chance']:.1%}, log-mel {f['speaker.logmel']:.1%}"
        return f"{text}, speaker {f['speaker.accuracy']:.1%} ({baselines})"


@contextmanager
def _judging(objective: Objective, autocast: Autocast) -> Iterator[None]:
    with ExitStack() as restore, torch.no_grad(), autocast():
        restore.callback(objective.train, objective.training)
        objective.eval()
        yield


def _voice(objective: Objective, audio: Tensor) -> Tensor:
    """Where the layer `voice` will be trained, it is scored from the start."""
    model = objective.model
    return model(
        audio.to(model.device), "voice" if isinstance(objective, Refinement) else model.speaker_layer
    )


class LabelValidator:
    """Loss and error rates on whole held-out utterances."""

    def __init__(self, reader: WindowReader, shape: WindowShape, settings: ValidationSettings) -> None:
        self.settings, self.batches = settings, list(draw_batches(reader, shape, 4 * settings.windows, BATCH))

    def __call__(self, objective: Objective, autocast: Autocast) -> Report:
        with _judging(objective, autocast):
            columns = (
                [x.to(objective.model.device) for x in (*b[:3], b.labels) if x is not None]
                for b in self.batches
            )
            totals = [
                objective(Inputs(audio, lengths, speakers, None, labels))
                for audio, lengths, speakers, labels in columns
            ]
        return Report(as_metrics(add_up(totals), "valid"))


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
        self.settings, self.held_out = settings, sample_windows([valid], shape, settings.windows, by_speaker)
        pairs = speaker_pairs(train, valid, settings.speakers)
        self.speakers = SpeakerTest(pairs, settings.windows) if len(pairs) > 1 else None
        if self.speakers:
            bad_files.add(self.speakers.enrolled.files | self.speakers.tested.files)
        elif settings.best == "speaker.accuracy":
            raise InputError("validation.best=speaker.accuracy needs held-out audio of at least two speakers")
        bad_files.add(self.held_out.files)

    def __call__(self, objective: Objective, autocast: Autocast) -> Report:
        """The negatives follow from torch's seed, which the caller sets."""
        model = objective.model
        with _judging(objective, autocast):
            totals = [
                objective(Inputs(*(x.to(model.device) for x in batch))) for batch in self.held_out.batches
            ]
            metrics = as_metrics(add_up(totals), "valid")
            few = replace(self.held_out, batches=self.held_out.batches[:RANK_BATCHES])
            frames = few.frames(lambda audio: model(audio.to(model.device)))
            if len(frames) > 1 and np.isfinite(frames).all():
                metrics["features.effective_rank"] = effective_rank(torch.from_numpy(frames))
            if self.speakers:
                metrics["speaker.accuracy"] = self.speakers.accuracy(partial(_voice, objective))
        return Report(metrics | (self.speakers.baselines if self.speakers else {}))

    def embeddings(self, objective: Objective, autocast: Autocast) -> tuple[np.ndarray, np.ndarray]:
        """The mean voice of held-out windows, and their speakers."""
        with _judging(objective, autocast):
            means = self.held_out.frames(partial(_voice, objective)).mean(1)
        return means[:MAX_EMBEDDINGS], self.held_out.speakers[:MAX_EMBEDDINGS]

    def clips(self, objective: Objective) -> list[Clip]:
        """The first held-out windows, with how well each step ahead is told from the clip's others."""
        if not isinstance(objective, Contrastive):
            return []
        with _judging(objective, nullcontext):
            return [_clip(objective, audio) for audio in self.held_out.audio[:CLIPS]]


def _clip(objective: Contrastive, audio: Tensor) -> Clip:
    model, loss = objective.model, objective.losses["main"]
    assert isinstance(loss, InfoNCE)
    audio = audio[None, : len(audio) // model.hop * model.hop]
    codes = model.encode(audio.to(model.device))
    contexts, _ = model.summarise(codes)
    odds = loss.score(loss.predictor(contexts[0]), loss.project(codes[0])[:, None])[0].softmax(2)
    scores = np.full(odds.shape[:2], np.nan)
    for step, table in enumerate(odds.cpu().numpy()):
        scores[step, loss.nearest + step :] = table.diagonal(loss.nearest + step)
    features = torch.cat(contexts, 2)[0].cpu().numpy()
    return Clip(audio[0].numpy(), LogMel()(audio)[0].numpy(), features, scores)
