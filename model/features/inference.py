"""What stands around a network when it is used: the caller's audio in, checked arrays out."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cpc_speech.model.audio import read_audio, to_model_rate
from cpc_speech.model.errors import InputError

Audio = str | PathLike[str] | np.ndarray | Tensor


def device_of(module: nn.Module) -> torch.device:
    return next(chain(module.parameters(), module.buffers())).device


@contextmanager
def evaluating(model: nn.Module, may_use_bf16: bool = True) -> Iterator[None]:
    """Evaluation mode, and full float32 unless the model `uses_bf16`. The caller's modes are restored."""
    device = device_of(model).type
    in_bf16 = may_use_bf16 and getattr(model, "uses_bf16", False)
    autocast = torch.autocast(device, torch.bfloat16) if in_bf16 else torch.autocast(device, enabled=False)
    with ExitStack() as restore, torch.no_grad(), autocast:
        if model.training:
            model.eval()
            restore.callback(model.train)
        if device == "cuda":  # TF32, cuDNN's default, would make features depend on how audio was batched
            cudnn: Any = torch.backends.cudnn
            for backend in (cudnn.conv, cudnn.rnn):
                restore.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        yield


def as_floats(audio: np.ndarray | Tensor) -> np.ndarray:
    if isinstance(audio, Tensor):
        audio = (audio.float() if audio.is_floating_point() else audio).numpy(force=True)
    samples = np.asarray(audio)
    if samples.dtype in (np.int16, np.int32):
        samples = samples / -np.iinfo(samples.dtype).min
    if samples.ndim not in (1, 2) or samples.dtype.kind != "f":
        raise InputError(
            f"audio must be float, int16 or int32 in 1 or 2 axes, not {samples.dtype} {samples.shape}"
        )
    if not np.isfinite(samples).all():
        raise InputError("the audio holds NaN or infinite samples")
    return samples.astype(np.float32, copy=False)


def as_samples(audio: Audio, sample_rate: int) -> np.ndarray:
    """A file, or an array at `sample_rate`, as mono float32 at the model's rate."""
    if isinstance(audio, str | PathLike):
        return read_audio(audio)
    samples = as_floats(audio)
    is_channels_first = samples.ndim == 2 and 0 < samples.shape[0] < samples.shape[1]
    return to_model_rate(samples.T if is_channels_first else samples, sample_rate)


def finite_array(frames: Tensor) -> np.ndarray:
    if not frames.sum().isfinite():
        raise InputError("the model gives features that are not finite: its weights are damaged")
    return frames.float().contiguous().cpu().numpy()


def joined(blocks: list[np.ndarray], axis: int = 0) -> np.ndarray:
    """Without a copy where there is one block."""
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis)
