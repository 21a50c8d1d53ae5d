"""A model is its trained parts. Each layer's name leads to one of them."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from cpc_speech.model.errors import InputError
from cpc_speech.model.features.inference import Audio, device_of
from cpc_speech.model.features.streaming import Stream
from cpc_speech.model.networks.base import Network
from cpc_speech.model.networks.cpc import CPC
from cpc_speech.model.networks.frozen import FrozenSource
from cpc_speech.model.networks.student import Student
from cpc_speech.model.networks.voice import Voice
from cpc_speech.model.recogniser import LabelHead
from cpc_speech.model.settings import SAMPLE_RATE, Layer

OUR_CLASSES: tuple[type[Network], ...] = (CPC, Student, Voice, FrozenSource)
NetworkClasses = type[Network] | Sequence[type[Network]] | None  # a user's own, for any of the parts


def class_list(own: NetworkClasses) -> list[type[Network]]:
    if own is None:
        return []
    return list(own) if isinstance(own, Sequence) else [own]


def classes_by_part(own: NetworkClasses) -> dict[str, type[Network]]:
    listed = class_list(own)
    by_part = {kind.part: kind for kind in listed}
    if len(by_part) < len(listed):
        raise InputError("network names two classes for one part of the model")
    return {kind.part: kind for kind in OUR_CLASSES} | by_part


class Model(nn.Module):
    """The networks that have been trained, in that order, and the head that fine-tuning gave the main one."""

    def __init__(self, networks: Iterable[Network] = (), head: LabelHead | None = None) -> None:
        super().__init__()
        self.parts = nn.ModuleDict({network.part: network for network in networks})
        self.head = head

    @property
    def networks(self) -> dict[str, Network]:
        return dict(self.parts.items())  # type: ignore[arg-type]

    @property
    def main(self) -> Network:
        """CPC or the student, whichever was trained last. It gives the default layer."""
        networks = list(self.networks.values())
        return next((each for each in reversed(networks) if each.part != Voice.part), networks[-1])

    def with_part(self, network: Network, head: LabelHead | None = None) -> "Model":
        """The model after a stage has trained `network`. A head whose input has changed leaves."""
        others = [each for each in self.networks.values() if each.part != network.part]
        return Model([*others, network], self.head if network.part == Voice.part else head)

    def untrained(self) -> "Model":
        return Model(network.untrained() for network in self.networks.values())

    @property
    def layers(self) -> tuple[str, ...]:
        """Its outputs, with the default first."""
        newest_first = reversed(self.networks.values())
        names = [layer for network in newest_first for layer in network.layers]
        return tuple(dict.fromkeys([self.main.layers[0], *names]))

    @property
    def speaker_layer(self) -> str:
        """`voice` if any part has learnt who speaks, and otherwise the default layer."""
        return "voice" if {"voice", "slow"} & set(self.layers) else self.layers[0]

    def find(self, layer: Layer) -> tuple[Network, str]:
        """The network that gives a layer, and its name for it."""
        if layer is None:
            return self.main, self.main.layers[0]
        if layer == "voice" and "voice" not in self.layers and "slow" in self.layers:
            layer = "slow"
        for network in self.networks.values():
            if layer in network.layers + network.inner_layers:
                return network, layer
        inner = [name for network in self.networks.values() for name in network.inner_layers]
        also = f". Its inner layers are {', '.join(inner)}" if inner else ""
        raise InputError(
            f"this model has trained the layers {', '.join(self.layers)}, and not {layer!r}{also}"
        )

    @property
    def device(self) -> torch.device:
        return device_of(self)

    @property
    def streams(self) -> bool:
        return self.main.streams

    @property
    def lookahead(self) -> int:
        return self.main.lookahead

    def dim(self, layer: Layer = None) -> int:
        network, name = self.find(layer)
        return network.dim(name)

    def forward(self, audio: Tensor, layer: Layer = None) -> Tensor:
        """`[batch, samples]` at 16 kHz to `[batch, samples // 160, dim]`: `features`, but differentiable."""
        network, name = self.find(layer)
        return network(audio, name)

    def features(self, audio: Audio, sample_rate: int = SAMPLE_RATE, layer: Layer = None) -> np.ndarray:
        """A file, or an array at `sample_rate`, to float32 `[frames, dim]`, 100 frames a second."""
        network, name = self.find(layer)
        return network.features(audio, sample_rate, name)

    def embed(self, audio: Audio, sample_rate: int = SAMPLE_RATE) -> np.ndarray:
        """One speaker vector of unit length, to be compared by cosine."""
        network, _ = self.find(self.speaker_layer)
        return network.embed(audio, sample_rate)

    def stream(self, sample_rate: int = SAMPLE_RATE, layer: Layer = None) -> Stream:
        """Start a new recording that arrives in chunks."""
        network, name = self.find(layer)
        return network.stream(sample_rate, name)
