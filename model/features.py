"""The one path from audio to features: whole, batched, in chunks or streamed."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from os import PathLike
from typing import Any, TypeVar

import numpy as np
import soxr
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .audio import Mixer, check_rate, read_audio, to_model_rate
from .errors import InputError
from .settings import FRAME, SAMPLE_RATE, Layer

SAMPLES_AT_ONCE = 30 * SAMPLE_RATE  # over the whole batch; bounds memory
MARGIN = SAMPLE_RATE
FEW_SAMPLES = 8
Frames = TypeVar("Frames", np.ndarray, Tensor)


class Extractor(nn.Module):
    """Anything that makes features: a local encoding of the audio, then a causal summary of it."""

    hop: int  # samples per encoded position
    reach: tuple[int, int]  # samples before and after its own that a position depends on

    layers: tuple[str, ...] = ("context", "encoder")
    streams = True  # False if a frame depends on the whole utterance

    def layer_named(self, layer: Layer) -> str:
        if layer is not None and layer not in self.layers:
            raise InputError(f"layer must be one of {', '.join(self.layers)}, not {layer!r}")
        return layer or self.layers[0]

    def is_trained(self, layer: str) -> bool:
        return True

    @property
    def speaker_layer(self) -> str:
        return "voice" if "voice" in self.layers and self.is_trained("voice") else self.layer_named(None)

    def encode(self, audio: Tensor) -> list[Tensor]:
        """`[batch, positions * hop]` to one `[batch, positions, width]` per branch."""
        raise NotImplementedError

    def summarise(self, codes: list[Tensor], state: Any) -> tuple[list[Tensor], Any]:
        return codes, state

    def join(self, branches: list[Tensor]) -> Tensor:
        return torch.cat(branches, 2)

    def dim(self, layer: Layer = None) -> int:
        with torch.no_grad():
            return self(torch.zeros(1, FRAME, device=self.device), layer).shape[2]

    @property
    def device(self) -> torch.device:
        return next(self.buffers()).device

    @property
    def lookahead(self) -> int:
        """The most samples past a frame's end that it depends on."""
        return self.hop - FRAME + self.reach[1]

    def frames(self, audio: Tensor, positions: slice, layer: Layer, state: Any) -> tuple[Tensor, Any]:
        layer = self.layer_named(layer)
        outputs = [code[:, positions] for code in self.encode(audio)]
        if layer != "encoder":
            outputs, state = self.summarise(outputs, state)
        joined = outputs[-1] if layer == "voice" else self.join(outputs)
        return joined[:, :, None].expand(-1, -1, self.hop // FRAME, -1).flatten(1, 2), state

    def forward(self, audio: Tensor, layer: Layer = None) -> Tensor:
        """`[batch, samples]` at 16 kHz to `[batch, samples // 160, dim]`, in one differentiable pass."""
        samples = audio.shape[1]
        padded = F.pad(audio, (0, self.hop - samples % self.hop + _round_up(self.reach[1], self.hop)))
        return self.frames(padded, slice(None), layer, None)[0][:, : samples // FRAME]

    def features(
        self,
        audio: str | PathLike[str] | np.ndarray | Tensor,
        sample_rate: int = SAMPLE_RATE,
        layer: Layer = None,
    ) -> np.ndarray:
        """A file, or an array at `sample_rate`, to float32 `[frames, dim]`.

        Frame t describes the audio from 10t to 10t + 10 ms.
        """
        if isinstance(audio, str | PathLike):
            samples = read_audio(audio)
        else:
            samples = _as_floats(audio)
            if samples.ndim == 2 and 0 < len(samples) < samples.shape[1]:  # channels first
                samples = samples.T
            samples = to_model_rate(samples, sample_rate)
        return self.whole(samples[None], layer)[0]

    def whole(self, audio: np.ndarray, layer: Layer) -> np.ndarray:
        """`[batch, samples]` to their frames. A model that does not stream takes a batch of one."""
        if self.streams:
            return BatchStream(self, layer, len(audio)).push(audio, last=True)
        (samples,) = audio
        blocks = list(self.pieces(lambda start, end: samples[start:end], len(samples), layer))
        return (blocks[0] if len(blocks) == 1 else np.concatenate(blocks))[None]

    def pieces(
        self, read: Callable[[int, int], np.ndarray], samples: int, layer: Layer
    ) -> Iterator[np.ndarray]:
        """The features of a model that does not stream. A long recording counts as several."""

        def work(piece: np.ndarray) -> np.ndarray:
            with evaluating(self):
                return _checked(self(torch.tensor(piece, device=self.device)[None], layer)[0])

        return in_pieces(work, read, samples, self.hop, FRAME)

    def embed(
        self, audio: str | PathLike[str] | np.ndarray | Tensor, sample_rate: int = SAMPLE_RATE
    ) -> np.ndarray:
        """One speaker vector of unit length, to be compared by cosine."""
        return pool([self.features(audio, sample_rate, self.speaker_layer)])

    def stream(self, sample_rate: int = SAMPLE_RATE, layer: Layer = None) -> "Stream":
        """Start a new recording that arrives in chunks."""
        if not self.streams:
            raise InputError(
                "this model looks at the whole utterance and cannot stream: the recipe `streaming` can"
            )
        return Stream(BatchStream(self, layer), sample_rate)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode and full float32, with the caller's modes restored afterwards."""
    device = next(chain(model.parameters(), model.buffers())).device.type
    # TF32, cuDNN's default, would make features depend on how the audio was batched.
    cudnn: list[Any] = [torch.backends.cudnn.conv, torch.backends.cudnn.rnn] * (device == "cuda")  # type: ignore[attr-defined]
    with ExitStack() as restore, torch.no_grad(), torch.autocast(device, enabled=False):
        if model.training:
            restore.callback(model.eval().train)
        for backend in cudnn:
            restore.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        yield


def in_pieces(
    work: Callable[[np.ndarray], Frames],
    read: Callable[[int, int], np.ndarray],
    samples: int,
    hop: int,
    frame: int,
    longest: int | None = None,
) -> Iterator[Frames]:
    """`work` on equal pieces of a long recording, each with a margin whose frames are dropped.

    `longest` is the most samples that `work` can take, margins included.
    """
    margin = _round_up(MARGIN, hop)
    at_once = min(SAMPLES_AT_ONCE, longest - 2 * margin) if longest else SAMPLES_AT_ONCE
    size = _round_up(-(-samples // max(1, -(-samples // at_once))), hop) or hop
    for start in range(0, max(samples, 1), size):
        first, is_last = max(0, start - margin), start + size >= samples
        frames = work(read(first, min(samples, start + size + margin)))
        yield frames[(start - first) // frame : None if is_last else (start + size - first) // frame]


def pool(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """The direction of the frames' mean, or zeros for audio too short to have a frame."""
    summed = np.sum([block.sum(0, np.float64) for block in blocks], 0)
    return (summed / (np.linalg.norm(summed) + 1e-30)).astype(np.float32)


def _round_up(samples: int, hop: int) -> int:
    return -(-samples // hop) * hop


def _as_floats(audio: np.ndarray | Tensor) -> np.ndarray:
    samples = audio.numpy(force=True) if isinstance(audio, Tensor) else np.asarray(audio)
    if samples.dtype in (np.int16, np.int32):
        samples = samples / -np.iinfo(samples.dtype).min
    if samples.ndim not in (1, 2) or samples.dtype.kind != "f":
        raise InputError(
            f"audio must be float, int16 or int32 in 1 or 2 axes, not {samples.dtype} {samples.shape}"
        )
    if not np.isfinite(samples).all():
        raise InputError("the audio holds NaN or infinite samples")
    return samples.astype(np.float32, copy=False)


class BatchStream:
    """Holds all the state of one batch of recordings, and nothing outlives it."""

    def __init__(self, extractor: Extractor, layer: Layer, batch: int = 1) -> None:
        self.extractor, self.layer = extractor, extractor.layer_named(layer)
        self.buffer = np.zeros((batch, 0), np.float32)
        self.history = 0  # samples at the buffer's start whose positions are already out
        self.state: Any = None
        self.ended = False

    def push(self, audio: np.ndarray, last: bool = False) -> np.ndarray:
        """Take `[batch, samples]` and return the frames that it completes. Silence follows the last."""
        if self.ended:
            raise InputError("this stream has finished: start another")
        self.ended = last
        hop, (before, after) = self.extractor.hop, self.extractor.reach
        self.buffer = np.concatenate([self.buffer, audio], 1)
        waiting = self.buffer.shape[1] - self.history
        frames = waiting // FRAME if last else max(0, waiting - after) // hop * (hop // FRAME)
        if not frames:
            return np.empty((len(audio), 0, self.extractor.dim(self.layer)), np.float32)

        blocks, limit = [], max(16, SAMPLES_AT_ONCE // (len(audio) * hop))
        total = _round_up(frames * FRAME, hop) // hop
        for done in range(0, total, limit):
            end = self.history + min(limit, total - done) * hop
            blocks.append(self._run(end, end + _round_up(after, hop)))
            self.history = min(end, _round_up(before, hop))
            self.buffer = self.buffer[:, end - self.history :]
        return (blocks[0] if len(blocks) == 1 else np.concatenate(blocks, 1))[:, :frames]

    def _run(self, end: int, needed: int) -> np.ndarray:
        audio = torch.from_numpy(self.buffer[:, :needed]).to(self.extractor.device)
        positions = slice(self.history // self.extractor.hop, end // self.extractor.hop)
        with evaluating(self.extractor):
            audio = F.pad(audio, (0, needed - audio.shape[1]))
            frames, self.state = self.extractor.frames(audio, positions, self.layer, self.state)
        return _checked(frames)


def _checked(frames: Tensor) -> np.ndarray:
    if not frames.sum().isfinite():
        raise InputError("the model gives features that are not finite: its weights are damaged")
    return frames.contiguous().cpu().numpy()


class Stream:
    """`push` chunks of any size, then `finish`. Joined, the results equal `features` of the whole."""

    def __init__(self, batch: BatchStream, sample_rate: int) -> None:
        self.batch, self.rate, self.mix = batch, check_rate(sample_rate), Mixer()
        self.resampler = (
            soxr.ResampleStream(sample_rate, SAMPLE_RATE, 1) if sample_rate != SAMPLE_RATE else None
        )
        self.received = self.passed_on = 0
        self.channels_first: bool | None = None

    def push(self, chunk: np.ndarray | Tensor) -> np.ndarray:
        """Take `[samples]`, or two axes with channels on either; return the `[frames, dim]` now complete."""
        samples = _as_floats(chunk)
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
