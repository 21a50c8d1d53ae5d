"""Masks over `[batch, time, 1]`, and the statistics that respect them.

A padding mask is 1 where there is audio. Digital silence is taken for padding.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from cpc_speech.model.networks.settings import NormaliseOver

TIME_MASK_SPAN = 4  # positions
SPEECH_THRESHOLD = 3e-3  # of the speech's energy: 25 dB below it
RUMBLE_BINS = 3  # the bins below 120 Hz say little about whether anyone speaks
SHORT_PAUSE = 50  # frames
TINY = 1e-30


class FrameMasks(NamedTuple):
    padding: Tensor
    counted: Tensor  # each frame's weight in the utterance's statistics


def frame_masks(power: Tensor, normalise_over: NormaliseOver, count_pauses: bool = True) -> FrameMasks:
    """`count_pauses` lets the short pauses within speech count as speech."""
    power = power.detach()
    if normalise_over == "audible":
        audible = power.sum(2, keepdim=True).sign()
        return FrameMasks(audible, audible)
    energy = power[..., RUMBLE_BINS:].sum(2, keepdim=True)
    audible = energy.sign()
    speech = speech_weights(energy)
    return FrameMasks(audible, _with_short_pauses(speech) * audible if count_pauses else speech)


def _with_short_pauses(speech: Tensor) -> Tensor:
    """A morphological closing: it fills the gaps within speech, and adds nothing before or after."""
    padded = F.pad(speech.transpose(1, 2), (SHORT_PAUSE - 1, SHORT_PAUSE - 1))
    dilated = F.max_pool1d(padded, SHORT_PAUSE, 1)
    return -F.max_pool1d(-dilated, SHORT_PAUSE, 1).transpose(1, 2)


def speech_weights(energy: Tensor) -> Tensor:
    """Near 1 for frames of speech and near 0 for pauses, however long the pauses are."""
    # The mean amplitude, weighted by amplitude, so that quiet frames do not lower it.
    level = energy.sum(1, keepdim=True) / (energy.sqrt().sum(1, keepdim=True) + TINY)
    threshold = SPEECH_THRESHOLD * level.square()
    log_ratio = (energy + TINY).log() - (threshold + TINY).log()
    # Bounded, since weights too small for a normal number slow a CPU down.
    return (2 * log_ratio).clamp(min=-20).sigmoid() * energy.sign()


def padding_mask_of(lengths: Tensor, positions: int) -> Tensor:
    """For windows of which `lengths` positions are audio."""
    return (torch.arange(positions, device=lengths.device) < lengths[:, None])[..., None]


def draw_time_mask(batch: int, positions: int, share: float, device: torch.device) -> Tensor:
    """True in random spans that cover about `share` of the positions."""
    draws = torch.rand(batch, 1, positions + TIME_MASK_SPAN - 1, device=device)
    highest_in_span = F.max_pool1d(draws, TIME_MASK_SPAN, 1).mT
    return highest_in_span > (1 - share) ** (1 / TIME_MASK_SPAN)


def masked_mean(x: Tensor, mask: Tensor) -> Tensor:
    """Over time: `[batch, time, channels]` to `[batch, 1, channels]`."""
    return (mask.transpose(-1, -2) @ x) / mask.sum(1, keepdim=True).clamp(min=1)


def standardise(x: Tensor, mask: Tensor) -> Tensor:
    """Mean and variance normalisation of each channel, within each window."""
    weights = (mask / mask.sum(1, keepdim=True).clamp(min=1)).transpose(-1, -2)
    centred = x - weights @ x
    return centred * (weights @ centred.square() + 1e-5).rsqrt()
