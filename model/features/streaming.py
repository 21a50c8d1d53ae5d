"""Features of audio that arrives in chunks. All state is in the stream, and none outlives it."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import soxr
import torch
from torch import Tensor
from torch.nn import functional as F

from cpc_speech.model.audio import Mixer, check_rate
from cpc_speech.model.errors import InputError
from cpc_speech.model.features.inference import as_floats, evaluating, finite_array, joined
from cpc_speech.model.features.pieces import LONGEST_PIECE, cut
from cpc_speech.model.settings import FRAME, SAMPLE_RATE, Layer, round_up

if TYPE_CHECKING:
    from cpc_speech.model.features.extractor import Extractor

FEW_SAMPLES = 8


class BatchStream:
    """Several recordings in step, as mono audio at the model's rate."""

    def __init__(self, extractor: "Extractor", layer: Layer, batch: int = 1) -> None:
        self.extractor = extractor
        self.layer = extractor.layer_named(layer)
        self.buffer = np.zeros((batch, 0), np.float32)
        self.history = 0  # samples at the buffer's start whose positions are already out
        self.state: Any = None
        self.ended = False

    def push(self, audio: np.ndarray, last: bool = False) -> np.ndarray:
        """Take `[batch, samples]` and return the frames that it completes. Silence follows the last."""
        if self.ended:
            raise InputError("this stream has finished: start another")
        self.ended = last
        pieces = cut(audio.shape[1], self.extractor.hop, LONGEST_PIECE // len(audio))
        return joined([self._advance(audio[:, piece.own], last and piece.is_last) for piece in pieces], 1)

    def _advance(self, audio: np.ndarray, last: bool) -> np.ndarray:
        hop = self.extractor.hop
        before, after = self.extractor.reach
        self.buffer = np.concatenate([self.buffer, audio], 1)
        waiting = self.buffer.shape[1] - self.history
        frames = waiting // FRAME if last else max(0, waiting - after) // hop * (hop // FRAME)
        if not frames:
            return np.empty((len(audio), 0, self.extractor.dim(self.layer)), np.float32)

        end = self.history + math.ceil(frames * FRAME / hop) * hop
        output = self._run(end, needed=end + round_up(after, hop))
        self.history = min(end, round_up(before, hop))
        self.buffer = self.buffer[:, end - self.history :]
        return output[:, :frames]

    def _run(self, end: int, needed: int) -> np.ndarray:
        audio = torch.from_numpy(self.buffer[:, :needed]).to(self.extractor.device)
        positions = slice(self.history // self.extractor.hop, end // self.extractor.hop)
        with evaluating(self.extractor):
            audio = F.pad(audio, (0, needed - audio.shape[1]))
            frames, self.state = self.extractor.next_frames(audio, positions, self.layer, self.state)
        return finite_array(frames)


class Stream:
    """`push` chunks of any size, then `finish`. Joined, the results equal `features` of the whole."""

    def __init__(self, batch: BatchStream, sample_rate: int) -> None:
        self.batch = batch
        self.rate = check_rate(sample_rate)
        self.mix = Mixer()
        self.resampler = None if self.rate == SAMPLE_RATE else soxr.ResampleStream(self.rate, SAMPLE_RATE, 1)
        self.received = 0
        self.passed_on = 0
        self.channels_first: bool | None = None

    def push(self, chunk: np.ndarray | Tensor) -> np.ndarray:
        """Take `[samples]`, or two axes with channels on either; return the `[frames, dim]` now complete."""
        samples = as_floats(chunk)
        if samples.ndim == 2:
            # A chunk can be shorter than it has channels, so the first that is clearly longer decides.
            if self.channels_first is None and samples.size and max(samples.shape) > FEW_SAMPLES:
                self.channels_first = len(samples) < samples.shape[1]
            samples = samples.T if self.channels_first else samples
        return self._push(self.mix(samples), last=False)

    def finish(self) -> np.ndarray:
        """Return the frames that were waiting for their look-ahead."""
        return self._push(np.zeros(0, np.float32), last=True)

    def _push(self, samples: np.ndarray, last: bool) -> np.ndarray:
        if self.resampler and not self.batch.ended:
            self.received += len(samples)
            samples = self.resampler.resample_chunk(np.ascontiguousarray(samples), last)
            samples = samples[: self.received * SAMPLE_RATE // self.rate - self.passed_on]
            self.passed_on += len(samples)
        return self.batch.push(samples[None], last)[0]
