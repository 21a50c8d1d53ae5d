"""Validation during training: the same held-out windows and negatives every time."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cpc_speech.data.batches.sample import Sample
from cpc_speech.model.bundle import Model
from cpc_speech.model.features.extractor import Extractor
from cpc_speech.model.layers.frontend import LogMel
from cpc_speech.model.objectives.base import Objective, add_up, as_metrics
from cpc_speech.validation.figures import Clip
from cpc_speech.validation.health import effective_rank
from cpc_speech.validation.phones import PhoneTest
from cpc_speech.validation.speakers import SpeakerTest

Autocast = Callable[[], AbstractContextManager[Any]]
CLIPS = 2
RANK_BATCHES = 4
MAX_EMBEDDINGS = 256


def describe(metrics: dict[str, float]) -> str:
    """The main metrics, for the console."""
    parts = []
    for name, style in (("loss", ".3f"), ("accuracy", ".1%"), ("error", ".1%")):
        if f"{name}.valid" in metrics:
            chance = metrics.get(f"{name}.valid_chance")
            beside = f" (chance {chance:{style}})" if chance else ""
            parts.append(f"{name} {metrics[f'{name}.valid']:{style}}{beside}")
    if "speaker.accuracy" in metrics:
        baselines = f"chance {metrics['speaker.chance']:.1%}, log-mel {metrics['speaker.logmel']:.1%}"
        parts.append(f"speaker {metrics['speaker.accuracy']:.1%} ({baselines})")
    shown = {"abx.within": "ABX within", "abx.across": "ABX across", "phone.accuracy": "phone"}
    parts += [f"{title} {metrics[name]:.1%}" for name, title in shown.items() if name in metrics]
    return ", ".join(parts)


@contextmanager
def _in_eval_mode(module: nn.Module, autocast: Autocast) -> Iterator[None]:
    """Without gradients, and in the precision of training."""
    with ExitStack() as restore, torch.no_grad(), autocast():
        restore.callback(module.train, module.training)
        module.eval()
        yield


def _features_of(network: Extractor, layer: str | None = None) -> Callable[[Tensor], Tensor]:
    return lambda audio: network(audio.to(network.device), layer)


@dataclass
class Validator:
    """Scores one stage's objective."""

    held_out: Sample
    speakers: SpeakerTest | None
    earlier: Model  # the parts that earlier stages trained
    autocast: Autocast
    checks_rank: bool
    phones: PhoneTest | None = None
    earlier_accuracies: dict[str, float] = field(default_factory=dict)  # which cannot change in this stage

    def samples(self, objective: Objective, replicas: int) -> int:
        """What a validation costs, as the audio that training's forward passes take in that time."""
        network = objective.model
        layers = {*network.layers, network.learnt_speaker_layer}
        on_one_core = self.held_out.samples + (len(layers) * self.speakers.samples if self.speakers else 0)
        return replicas * on_one_core + (self.phones.samples if self.phones else 0)

    def __call__(self, objective: Objective, with_phones: bool = True) -> dict[str, float]:
        """The negatives follow from torch's seed, which the caller sets."""
        network = objective.model
        with _in_eval_mode(objective, self.autocast):
            totals = add_up(objective(batch.to(network.device)) for batch in self.held_out.batches)
            metrics = as_metrics(totals, "valid")
            if self.checks_rank:
                metrics |= self._rank(network)
            if self.speakers:
                metrics |= self._speaker_accuracies(self.speakers, network)
        if self.phones and with_phones and math.isfinite(metrics["loss.valid"]):
            metrics |= self.phones(network)
        return metrics | (self.speakers.baselines if self.speakers else {})

    def _rank(self, network: Extractor) -> dict[str, float]:
        few = replace(self.held_out, batches=self.held_out.batches[:RANK_BATCHES])
        frames = few.frames(_features_of(network))
        if len(frames) < 2 or not np.isfinite(frames).all():
            return {}
        return {"features.effective_rank": effective_rank(torch.from_numpy(frames))}

    def _speaker_accuracies(self, test: SpeakerTest, network: Any) -> dict[str, float]:
        """Of the layer that is being learnt, and of every trained layer."""
        others = [each for each in self.earlier.networks.values() if each.part != network.part]
        if not self.earlier_accuracies:
            for other in others:
                self.earlier_accuracies |= {
                    name: test.accuracy(_features_of(other, name)) for name in other.layers
                }
        learnt = network.learnt_speaker_layer
        own = {name: test.accuracy(_features_of(network, name)) for name in {*network.layers, learnt}}
        by_layer = self.earlier_accuracies | {name: own[name] for name in network.layers}
        return {"speaker.accuracy": own[learnt]} | {
            f"speaker.accuracy_{name}": x for name, x in by_layer.items()
        }

    def embeddings(self, objective: Objective) -> tuple[np.ndarray, np.ndarray]:
        """The mean of each held-out window in the layer that best tells speakers, and their names."""
        network = objective.model
        with _in_eval_mode(objective, self.autocast):
            means = self.held_out.frames(_features_of(network, network.speaker_layer)).mean(1)
        return means[:MAX_EMBEDDINGS], self.held_out.speakers[:MAX_EMBEDDINGS]

    def clips(self, objective: Objective) -> list[Clip]:
        """The first held-out windows, if the objective has scores to show beside their features."""
        network = objective.model
        clips = []
        with _in_eval_mode(objective, nullcontext):
            for whole in self.held_out.clips[:CLIPS]:
                audio = whole[: len(whole) // network.hop * network.hop]
                scores = objective.prediction_scores(audio.to(network.device))
                if scores is not None:
                    features = _features_of(network)(audio[None])[0].cpu().numpy()
                    log_mel = LogMel()(audio[None])[0].numpy()
                    clips.append(Clip(audio.numpy(), log_mel, features, scores.cpu().numpy()))
        return clips
