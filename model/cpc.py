"""The CPC network."""

from typing import Any

import torch
from torch import Tensor, nn

from .features import Extractor
from .layers.context import CONTEXTS
from .layers.dropout import dropout
from .layers.encoder import Encoder
from .layers.frontend import FRONTENDS, Cepstra
from .layers.spectrum import Perturbation, Power
from .layers.student import Student
from .layers.supervector import Supervector
from .settings import Layer, ModelSettings


class CPC(Extractor):
    """A front end, then one encoder and context network per branch. Features join the branches.

    With `student_layers`, the best features come from a student that this network has taught.
    """

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.settings, self.hop, self.reach = settings, settings.hop, settings.reach
        self.layers = ("context", "encoder", *["voice"] * bool(settings.voice_dim))
        self.streams, self.hidden_dim = settings.streams, settings.context_dim
        self.frontend = FRONTENDS[settings.frontend](settings)
        branches = settings.branches.items()
        self.cepstra = nn.ModuleDict({name: Cepstra(b.cepstra) for name, b in branches if b.uses_cepstra})
        inputs = {name: b.cepstra if b.uses_cepstra else self.frontend.channels for name, b in branches}
        self.encoders = nn.ModuleDict({name: self.make_encoder(inputs[name], b) for name, b in branches})
        self.contexts = nn.ModuleDict({name: CONTEXTS[b.context](b) for name, b in branches})

        if settings.student_layers:
            self.power, self.student, self.voice = Power(), Student(settings), Supervector(settings)
            self.layers, self.hidden_dim = ("phones", "voice", "context", "encoder"), settings.student_width

    def is_trained(self, layer: str) -> bool:
        """A run that stopped in its first phase has no student yet."""
        part = {"phones": "student", "voice": "voice"}.get(layer, "")
        return not hasattr(self, part) or bool(getattr(self, part).is_trained)

    def layer_named(self, layer: Layer) -> str:
        return super().layer_named("context" if layer is None and not self.is_trained("phones") else layer)

    def frames(self, audio: Tensor, positions: slice, layer: Layer, state: Any) -> tuple[Tensor, Any]:
        if self.settings.student_layers and (layer := self.layer_named(layer)) in ("phones", "voice"):
            return (self.student.phones if layer == "phones" else self.voice)(self.power(audio)), None
        return super().frames(audio, positions, layer, state)

    def hidden(self, audio: Tensor, change: Perturbation | None = None) -> Tensor:
        """`[batch, positions, hidden_dim]`, for fine-tuning. Only a student's input can be perturbed."""
        if self.settings.student_layers:
            return self.student(self.power(audio), change)
        return self.context(audio)

    def context(self, audio: Tensor) -> Tensor:
        """Of the main branch, `[batch, positions, context_dim]`."""
        return self.summarise(self.encode(audio))[0][0]

    def make_encoder(self, channels: int, settings: ModelSettings) -> nn.Module:
        """From the front end's `[batch, time, channels]` to `[batch, positions, settings.width]`."""
        return Encoder(channels, settings)

    def calibrate(self, clips: list[Tensor]) -> None:
        """Take the statistics that standardise the input from a sample of the training audio."""
        self.frontend.calibrate(clips)
        if self.settings.student_layers:
            self.voice.fit((self.power(clip[None]) for clip in clips), rounds=0)
        for cepstra in self.cepstra.values():
            assert isinstance(cepstra, Cepstra)
            cepstra.calibrate([self.frontend(clip[None])[0] for clip in clips])

    def encode(self, audio: Tensor) -> list[Tensor]:
        x = self.frontend(audio)
        return [
            encoder(self.cepstra[name](x) if name in self.cepstra else x)
            for name, encoder in self.encoders.items()
        ]

    def summarise(self, codes: list[Tensor], state: Any = None) -> tuple[list[Tensor], Any]:
        rates = [branch.dropout * self.training for branch in self.settings.branches.values()]
        branches = zip(self.contexts.values(), codes, rates, state or [None] * len(codes), strict=True)
        contexts, state = zip(
            *(context(dropout(z, rate), s) for context, z, rate, s in branches), strict=True
        )
        return list(contexts), state

    def join(self, branches: list[Tensor]) -> Tensor:
        return torch.cat([branches[0], *(self.settings.voice_gain * voice for voice in branches[1:])], 2)

    def dim(self, layer: Layer = None) -> int:
        branches, voice = self.settings.branches.values(), self.settings.voice_dim
        sizes = {"encoder": sum(b.width for b in branches), "context": sum(b.context_dim for b in branches)}
        if self.settings.student_layers:
            sizes["phones"], voice = self.student.dim, self.voice.dim
        return (sizes | {"voice": voice})[self.layer_named(layer)]
