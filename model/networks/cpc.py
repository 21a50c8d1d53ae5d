"""The CPC network (van den Oord, Li and Vinyals 2018)."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from cpc_speech.model.features.extractor import repeat_frames
from cpc_speech.model.layers.context import CONTEXTS
from cpc_speech.model.layers.dropout import dropout
from cpc_speech.model.layers.encoder import Encoder
from cpc_speech.model.layers.frontend import FRONTENDS, Cepstra
from cpc_speech.model.networks.base import Network
from cpc_speech.model.networks.settings import CPCSettings
from cpc_speech.model.settings import ALL_LAYERS, Layer


class CPC(Network):
    """A front end, then an encoder and a causal context network for each branch."""

    part = "cpc"
    settings_type = CPCSettings
    settings: CPCSettings

    def __init__(self, settings: CPCSettings) -> None:
        super().__init__(settings)
        self.hop = settings.hop
        self.reach = settings.reach
        self.hidden_dim = settings.context_dim
        self.layers = ("context", "encoder", "slow") if settings.slow_dim else ("context", "encoder")

        self.frontend = FRONTENDS[settings.frontend](settings)
        self.streams = self.frontend.streams
        self.cepstra = nn.ModuleDict()
        self.encoders = nn.ModuleDict()
        for name, branch in settings.branches.items():
            channels = self.frontend.channels
            if branch.uses_cepstra:
                self.cepstra[name] = Cepstra(branch.cepstra)
                channels = branch.cepstra
            self.encoders[name] = self.make_encoder(channels, branch)
        self.contexts = nn.ModuleDict(
            {name: CONTEXTS[branch.context](branch) for name, branch in settings.branches.items()}
        )

    def make_encoder(self, channels: int, settings: CPCSettings) -> nn.Module:
        """From the front end's `[batch, time, channels]` to `[batch, positions, settings.width]`."""
        return Encoder(channels, settings)

    def calibrate(self, clips: list[Tensor]) -> None:
        self.frontend.calibrate(clips)
        for cepstra in self.cepstra.values():
            assert isinstance(cepstra, Cepstra)
            cepstra.calibrate([self.frontend(clip[None])[0] for clip in clips])

    def untrained(self) -> Self:
        twin = super().untrained()
        twin.frontend.load_state_dict(self.frontend.state_dict())
        twin.cepstra.load_state_dict(self.cepstra.state_dict())
        return twin

    def encode(self, audio: Tensor) -> list[Tensor]:
        """`[batch, positions * hop]` to each branch's codes, `[batch, positions, width]`."""
        x = self.frontend(audio)
        return [
            encoder(self.cepstra[name](x) if name in self.cepstra else x)
            for name, encoder in self.encoders.items()
        ]

    def summarise(self, codes: list[Tensor], state: Any = None) -> tuple[list[Tensor], Any]:
        """Each branch's contexts, and the state after them."""
        contexts, states = [], []
        for index, (name, branch) in enumerate(self.settings.branches.items()):
            z = dropout(codes[index], branch.dropout, self.training)
            context, after = self.contexts[name](z, state[index] if state else None)
            contexts.append(context)
            states.append(after)
        return contexts, states

    def hidden(self, audio: Tensor, power: Tensor | None = None) -> Tensor:
        contexts, _ = self.summarise(self.encode(audio))
        return contexts[0]

    def next_frames(self, audio: Tensor, positions: slice, layer: str, state: Any) -> tuple[Tensor, Any]:
        codes = [each[:, positions] for each in self.encode(audio)]
        if layer == "encoder":
            return repeat_frames(self._join(codes), self.settings.stride), state
        contexts, state = self.summarise(codes, state)
        features = contexts[-1] if layer == "slow" else self._join(contexts)
        if layer == ALL_LAYERS:
            features = torch.cat([self._join(codes), features, *contexts[1:]], 2)
        return repeat_frames(features, self.settings.stride), state

    def _join(self, branches: list[Tensor]) -> Tensor:
        main, *slow = branches
        return torch.cat([main, self.settings.slow_gain * slow[0]], 2) if slow else main

    @property
    def layers_by_depth(self) -> tuple[str, ...]:
        return ("encoder", "context", "slow") if self.settings.slow_dim else ("encoder", "context")

    @property
    def speaker_layer(self) -> str:
        return "slow" if self.settings.slow_dim else "context"

    def dim(self, layer: Layer = None) -> int:
        branches = self.settings.branches.values()
        widths = {
            "encoder": sum(branch.width for branch in branches),
            "context": sum(branch.context_dim for branch in branches),
            "slow": self.settings.slow_dim,
        }
        widths[ALL_LAYERS] = sum(widths.values())
        return widths[self.layer_named(layer)]
