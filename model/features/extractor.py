"""The one path from audio to features: whole, batched, in pieces or streamed."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpc_speech.model.errors import InputError
from cpc_speech.model.features.inference import Audio, as_samples, device_of, evaluating, finite_array, joined
from cpc_speech.model.features.pieces import cut, in_pieces
from cpc_speech.model.features.streaming import BatchStream, Stream
from cpc_speech.model.settings import ALL_LAYERS, FRAME, SAMPLE_RATE, Layer, round_up

BF16_LENGTHS = 32 * FRAME  # are multiples of this, since oneDNN plans its kernels anew for each


class Extractor(nn.Module):
    """Audio to frames. A subclass overrides `frames`, or `next_frames` if it can stream."""

    hop: int  # samples per position
    reach: tuple[int, int]  # samples before and after its own that a position's input depends on
    layers: tuple[str, ...]  # its outputs, with the default first
    inner_layers: tuple[str, ...] = ()  # which can be asked for too
    uses_bf16 = False  # in `features`, which gives float32 all the same
    streams = False  # true if no frame depends on audio past its reach

    def frames(self, audio: Tensor, layer: str) -> Tensor:
        """`[batch, positions * hop]` to `[batch, frames, dim]`."""
        return self.next_frames(audio, slice(None), layer, None)[0]

    def next_frames(self, audio: Tensor, positions: slice, layer: str, state: Any) -> tuple[Tensor, Any]:
        """The frames of `positions`, and the state after them. `state` is None at a recording's start."""
        raise NotImplementedError

    def dim(self, layer: Layer = None) -> int:
        with evaluating(self):
            return self(torch.zeros(1, FRAME, device=self.device), layer).shape[2]

    @property
    def device(self) -> torch.device:
        return device_of(self)

    @property
    def lookahead(self) -> int:
        """If it streams: the most samples past a frame's end that the frame depends on."""
        return self.hop - FRAME + self.reach[1]

    @property
    def speaker_layer(self) -> str:
        """The layer that best tells who speaks."""
        return self.layers[0]

    @property
    def layers_by_depth(self) -> tuple[str, ...]:
        """From the input on. If there are several, the layer `all` joins them."""
        return self.layers[:1]

    def layer_named(self, layer: Layer) -> str:
        joined = (ALL_LAYERS,) if len(self.layers_by_depth) > 1 else ()
        if layer is not None and layer not in self.layers + self.inner_layers + joined:
            raise InputError(f"layer must be one of {', '.join(self.layers)}, not {layer!r}")
        return layer or self.layers[0]

    def find(self, layer: Layer) -> tuple["Extractor", str]:
        """The network that gives a layer, and its name for it. A `Model` has this method too."""
        return self, self.layer_named(layer)

    def in_one_pass(self, audio: Tensor, layer: str) -> Tensor:
        samples = audio.shape[1]
        padding = self.hop - samples % self.hop + round_up(self.reach[1], self.hop)
        return self.frames(F.pad(audio, (0, padding)), layer)[:, : samples // FRAME]

    def forward(self, audio: Tensor, layer: Layer = None) -> Tensor:
        """`[batch, samples]` at 16 kHz to `[batch, samples // 160, dim]`: `features`, but differentiable."""
        layer = self.layer_named(layer)
        pieces = list(cut(audio.shape[1], self.hop))
        if self.streams or len(pieces) == 1:
            return self.in_one_pass(audio, layer)
        parts = [
            self.in_one_pass(audio[:, piece.heard], layer)[:, piece.own_frames(FRAME)] for piece in pieces
        ]
        return torch.cat(parts, 1)

    def blocks(
        self, read: Callable[[int, int], np.ndarray], samples: int, layer: str
    ) -> Iterator[np.ndarray]:
        """One recording's features, a piece at a time. `read` gives its samples from a start to an end."""

        def work(piece: np.ndarray) -> np.ndarray:
            audio = torch.tensor(piece, device=self.device)[None]
            if self.uses_bf16:
                audio = F.pad(audio, (0, -len(piece) % BF16_LENGTHS))
            with evaluating(self):
                return finite_array(self.in_one_pass(audio, layer)[0, : len(piece) // FRAME])

        if not self.streams:
            yield from in_pieces(work, read, samples, self.hop, FRAME)
            return
        stream = BatchStream(self, layer)
        for piece in cut(samples, self.hop):
            yield stream.push(read(piece.own.start, piece.own.stop)[None], piece.is_last)[0]

    def features(self, audio: Audio, sample_rate: int = SAMPLE_RATE, layer: Layer = None) -> np.ndarray:
        """A file, or an array at `sample_rate`, to float32 `[frames, dim]`.

        Frame t describes the audio from 10t to 10t + 10 ms.
        """
        layer = self.layer_named(layer)
        samples = as_samples(audio, sample_rate)
        return joined(list(self.blocks(lambda start, end: samples[start:end], len(samples), layer)))

    def embed(self, audio: Audio, sample_rate: int = SAMPLE_RATE) -> np.ndarray:
        """One speaker vector of unit length, to be compared by cosine."""
        return pool([self.features(audio, sample_rate, self.speaker_layer)])

    def stream(self, sample_rate: int = SAMPLE_RATE, layer: Layer = None) -> Stream:
        """Start a new recording that arrives in chunks."""
        if not self.streams:
            raise InputError(
                "this model looks at the whole utterance and cannot stream: the recipe `streaming` can"
            )
        return Stream(BatchStream(self, layer), sample_rate)


def repeat_frames(x: Tensor, times: int) -> Tensor:
    return x[:, :, None].expand(-1, -1, times, -1).flatten(1, 2)


def pool(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """The direction of the frames' mean, or zeros for audio too short to have a frame."""
    summed = np.sum([block.sum(0, np.float64) for block in blocks], 0)
    return (summed / (np.linalg.norm(summed) + 1e-30)).astype(np.float32)
