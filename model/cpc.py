"""The network, and the network joined to its losses for training."""

from typing import Any

import torch
from torch import Tensor, nn

from .context import CONTEXTS
from .dropout import dropout
from .encoder import Encoder
from .features import Extractor
from .frontend import FRONTENDS, Cepstra
from .infonce import CHANCE_CORRECT, CHANCE_LOSS, CORRECT, COUNT, LOSS, InfoNCE
from .settings import LossSettings, ModelSettings

# Distances between frames, as in ABX and k-means, should follow the phones and not the voice.
VOICE_GAIN = 0.1


class CPC(Extractor):
    """A front end, then one encoder and context network per stream. Features join the streams."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.settings, self.hop, self.reach = settings, settings.hop, settings.reach
        self.frontend = FRONTENDS[settings.frontend]()
        streams = settings.streams.items()
        self.cepstra = nn.ModuleDict({name: Cepstra(s.cepstra) for name, s in streams if s.hears_cepstra})
        self.encoders = nn.ModuleDict(
            {
                name: Encoder(s.cepstra if s.hears_cepstra else self.frontend.channels, s)
                for name, s in streams
            }
        )
        self.contexts = nn.ModuleDict({name: CONTEXTS[s.context](s) for name, s in streams})

    def calibrate(self, clips: list[Tensor]) -> None:
        """Take the statistics that standardise the input from a sample of the training audio."""
        self.frontend.calibrate(clips)
        for cepstra in self.cepstra.values():
            assert isinstance(cepstra, Cepstra)
            cepstra.calibrate([self.frontend(clip[None])[0] for clip in clips])

    def encode(self, audio: Tensor) -> list[Tensor]:
        x = self.frontend(audio)
        return [
            encoder(self.cepstra[name](x) if name in self.cepstra else x)
            for name, encoder in self.encoders.items()
        ]

    def summarise(self, codes: list[Tensor], state: Any) -> tuple[list[Tensor], Any]:
        rates = [stream.dropout * self.training for stream in self.settings.streams.values()]
        streams = zip(self.contexts.values(), codes, rates, state or [None] * len(codes), strict=True)
        contexts, state = zip(*(context(dropout(z, rate), s) for context, z, rate, s in streams), strict=True)
        return list(contexts), state

    def join(self, streams: list[Tensor]) -> Tensor:
        return torch.cat([streams[0], *(VOICE_GAIN * voice for voice in streams[1:])], 2)

    def dim(self, layer: str = "context") -> int:
        if layer == "encoder":
            return sum(stream.width for stream in self.settings.streams.values())
        return sum(context.dim for context in self.contexts.values())  # type: ignore[misc]


class Learner(nn.Module):
    """Losses come as totals, which add up over batches and ranks and are divided once."""

    def __init__(self, model: ModelSettings, loss: LossSettings) -> None:
        super().__init__()
        self.model, self.settings = CPC(model), loss
        self.losses = nn.ModuleDict(
            {
                name: InfoNCE(self.model.contexts[name].dim, model.streams[name].width, settings)  # type: ignore[arg-type]
                for name, settings in loss.streams(model).items()
            }
        )
        self.columns = [settings.steps for settings in loss.streams(model).values()]

    def forward(
        self, audio: Tensor, lengths: Tensor, speakers: Tensor, context_audio: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the totals and each stream's contexts, which come from `context_audio` if given."""
        codes = self.model.encode(audio)
        contexts, _ = self.model.summarise(
            codes if context_audio is None else self.model.encode(context_audio), None
        )
        steps = lengths // self.model.hop
        streams = zip(self.losses.values(), codes, contexts, strict=True)
        return torch.cat([loss(z, context, steps, speakers) for loss, z, context in streams], 1), contexts

    def mean(self, totals: Tensor) -> Tensor:
        """Each row of the totals per prediction, averaged over the streams."""
        sums = torch.stack([stream.sum(-1) for stream in totals.split(self.columns, -1)])
        return (sums / sums[..., COUNT, None].detach().clamp(min=1)).mean(0)

    def report(self, totals: Tensor, split: str) -> dict[str, float]:
        """Named figures. Those per predicted step are the main stream's."""
        mean = self.mean(totals).tolist()
        figures = {
            f"loss.{split}": mean[LOSS],
            f"loss.{split}_chance": mean[CHANCE_LOSS],
            f"accuracy.{split}": mean[CORRECT],
            f"accuracy.{split}_chance": mean[CHANCE_CORRECT],
        }
        streams = totals.split(self.columns, 1)
        if len(streams) > 1:
            for name, stream in zip(self.losses, streams, strict=True):
                figures[f"loss.{split}_{name}"] = (
                    stream[LOSS].sum() / stream[COUNT].sum().clamp(min=1)
                ).item()
        main = streams[0]
        for step, accuracy in enumerate((main[CORRECT] / main[COUNT].clamp(min=1)).tolist(), 1):
            figures[f"prediction.{split}_step_{step:02d}"] = accuracy
        chance = main[CHANCE_CORRECT].sum() / main[COUNT].sum().clamp(min=1)
        return figures | {f"prediction.{split}_chance": chance.item()}
