"""Waveform augmentation for a whole batch, on its device.

All randomness is torch's, which is seeded per batch, so a resumed run hears the same audio.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cpc_speech.configs.training import AugmentSettings
from cpc_speech.data.corpus import Corpus
from cpc_speech.model.audio import AudioError
from cpc_speech.model.errors import InputError
from cpc_speech.model.objectives.base import Inputs
from cpc_speech.model.settings import SAMPLE_RATE

NOISE_CLIPS = 200
NOISE_CLIP_SAMPLES = 5 * SAMPLE_RATE
FFT = 512
HOP = 128
FILTER_TAPS = 257


def _uniform(audio: Tensor, low: float, high: float) -> Tensor:
    """One draw per window, `[batch, 1]`."""
    return torch.empty_like(audio[:, :1]).uniform_(low, high)


def _rms(audio: Tensor) -> Tensor:
    return audio.square().mean(1, keepdim=True).sqrt().clamp(min=1e-8)


def _convolve(audio: Tensor, response: Tensor, delay: int = 0) -> Tensor:
    size = 1 << (audio.shape[1] + response.shape[1]).bit_length()
    result = torch.fft.irfft(torch.fft.rfft(audio, size) * torch.fft.rfft(response, size))
    return result[:, delay : delay + audio.shape[1]]


def change_speed(audio: Tensor, lengths: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
    """Play each window `factor` times as fast, by linear interpolation. Returns the new lengths too."""
    samples = audio.shape[1]
    position = torch.arange(samples, device=audio.device) * factor
    before = position.long().clamp_(max=samples)
    padded = F.pad(audio, (0, 2))
    played = padded.gather(1, before).lerp_(padded[:, 1:].gather(1, before), position.frac_())
    return played, (lengths / factor[:, 0]).long().clamp(max=samples)


def shift_pitch(audio: Tensor, semitones: Tensor) -> Tensor:
    """A phase vocoder that moves each frequency and keeps the timing, so frames stay aligned."""
    ratio = 2 ** (semitones[:, :, None] / 12)
    window = torch.hann_window(FFT, device=audio.device)
    padded = F.pad(audio, (FFT, FFT))
    spectrum = torch.fft.rfft(padded.unfold(1, FFT, HOP) * window)
    bins = torch.arange(spectrum.shape[2], device=audio.device)
    expected = 2 * math.pi * HOP / FFT * bins
    phase = spectrum.angle()
    surplus = (phase.diff(dim=1, prepend=phase[:, :1]) - expected + math.pi) % (2 * math.pi) - math.pi
    source = (bins / ratio).round().long().expand(spectrum.shape)
    heard = source < len(bins)
    source = source.clamp(max=len(bins) - 1)
    # The gain in phase is added to the bin's own, which keeps neighbouring bins coherent.
    gained = ((expected + surplus).gather(2, source) * (ratio - 1) % (2 * math.pi)).cumsum(1)
    centred = math.pi * (bins - source)
    moved = torch.polar(spectrum.abs().gather(2, source) * heard, phase.gather(2, source) + gained + centred)
    frames = torch.fft.irfft(moved) * window
    shifted = F.fold(frames.mT, (1, padded.shape[1]), (1, FFT), stride=(1, HOP))[:, 0, 0, FFT:-FFT]
    return shifted * _rms(audio) / _rms(shifted)


def add_noise(audio: Tensor, noise: Tensor, snr: Tensor) -> Tensor:
    return audio + noise * (_rms(audio) / _rms(noise) * 10 ** (-snr / 20))


def coloured_noise(audio: Tensor) -> Tensor:
    """Between white and brown."""
    spectrum = torch.fft.rfft(torch.randn_like(audio))
    hertz = torch.fft.rfftfreq(audio.shape[1], 1 / SAMPLE_RATE, device=audio.device).clamp(min=50)
    return torch.fft.irfft(spectrum * hertz ** -_uniform(audio, 0, 1), audio.shape[1])


def reverberate(audio: Tensor, seconds: Tensor) -> Tensor:
    """The direct sound, and as much again in a tail that falls by 60 dB in `seconds`."""
    time = torch.arange(1, audio.shape[1], device=audio.device) / SAMPLE_RATE
    tail = torch.randn_like(audio[:, 1:]) * 10 ** (-3 * time / seconds).clamp(min=-12)
    response = F.pad(F.normalize(tail, dim=1), (1, 0), value=1.0)
    return _convolve(audio, response / math.sqrt(2))


def reject_band(audio: Tensor, low: Tensor, high: Tensor) -> Tensor:
    offsets = torch.arange(FILTER_TAPS, device=audio.device) - FILTER_TAPS // 2

    def low_pass(hertz: Tensor) -> Tensor:
        return 2 * hertz / SAMPLE_RATE * torch.sinc(2 * hertz / SAMPLE_RATE * offsets)

    window = torch.hann_window(FILTER_TAPS, periodic=False, device=audio.device)
    return audio - _convolve(audio, (low_pass(high) - low_pass(low)) * window, FILTER_TAPS // 2)


def mask_time(audio: Tensor, start: Tensor, samples: Tensor) -> Tensor:
    time = torch.arange(audio.shape[1], device=audio.device)
    return audio * ((time < start) | (time >= start + samples))


def read_noise(corpus: Corpus, seed: int) -> Tensor:
    """A bounded sample of a noise corpus, end to end, each clip at the same loudness."""
    table = corpus.table
    random = np.random.default_rng(seed)
    clips = []
    for row in random.choice(len(table), NOISE_CLIPS, p=table.length / table.length.sum()):
        samples = min(NOISE_CLIP_SAMPLES, int(table.end[row] - table.start[row]))
        offset = int(random.integers(table.end[row] - table.start[row] - samples + 1))
        try:
            clip = torch.from_numpy(table.read(row, offset, samples))[None]
            clips.append((clip / _rms(clip))[0])
        except AudioError as error:
            corpus.bad_files.add({table.file[row]: error.reason})
    if not clips:
        raise InputError("augment.noise_corpus holds no usable audio")
    return torch.cat(clips)


class Augmenter:
    def __init__(self, settings: AugmentSettings, noise: Tensor | None = None) -> None:
        self.settings = settings
        self.noise = noise
        effects = {
            self._pitch: settings.pitch,
            self._reverb: settings.reverb,
            self._noise: settings.noise_snr is not None,
            self._band: settings.band_reject,
            self._mask: settings.time_mask,
        }
        self.effects = [effect for effect, chosen in effects.items() if chosen]

    def __call__(self, batch: Inputs) -> Inputs:
        audio = batch.audio
        if self.settings.speed:  # for the targets too, which must stay aligned
            factors = 1 + _uniform(audio, -1, 1) * self.settings.speed * self._chosen(audio)
            audio, lengths = change_speed(audio, batch.lengths, factors)
            batch = batch._replace(audio=audio, lengths=lengths)
        if not self.effects:
            return batch
        padding_mask = torch.arange(audio.shape[1], device=audio.device) < batch.lengths[:, None]
        for effect in self.effects:
            audio = torch.where(self._chosen(audio) & padding_mask, effect(audio), audio)
        return (
            batch._replace(audio=audio) if self.settings.side == "both" else batch._replace(augmented=audio)
        )

    def _chosen(self, audio: Tensor) -> Tensor:
        return _uniform(audio, 0, 1) < self.settings.probability

    def _pitch(self, audio: Tensor) -> Tensor:
        return shift_pitch(audio, _uniform(audio, -1, 1) * self.settings.pitch)

    def _reverb(self, audio: Tensor) -> Tensor:
        return reverberate(audio, _uniform(audio, 0.1, 1) * self.settings.reverb)

    def _noise(self, audio: Tensor) -> Tensor:
        if self.noise is None:
            noise = coloured_noise(audio)
        else:
            start = torch.randint(len(self.noise), (len(audio), 1), device=audio.device)
            noise = self.noise[(start + torch.arange(audio.shape[1], device=audio.device)) % len(self.noise)]
        return add_noise(audio, noise, _uniform(audio, 0, 10) + (self.settings.noise_snr or 0))

    def _band(self, audio: Tensor) -> Tensor:
        width = _uniform(audio, 0, self.settings.band_reject)
        low = _uniform(audio, 0, 1) * (SAMPLE_RATE / 2 - width)
        return reject_band(audio, low, low + width)

    def _mask(self, audio: Tensor) -> Tensor:
        samples = _uniform(audio, 0, self.settings.time_mask * SAMPLE_RATE)
        return mask_time(audio, _uniform(audio, 0, 1) * (audio.shape[1] - samples), samples)
