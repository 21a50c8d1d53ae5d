"""InfoNCE on utterances: two crops of one belong together, whatever room and microphone each is heard in."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpc_speech.model.layers.masks import masked_mean, speech_weights
from cpc_speech.model.networks.voice import SpeakerEncoder, Voice
from cpc_speech.model.objectives.base import Inputs, Objective, Totals, total
from cpc_speech.model.objectives.settings import SpeakerSettings
from cpc_speech.model.objectives.whole_batch import gather
from cpc_speech.model.settings import SAMPLE_RATE, round_up

EXCLUDED = -1e4  # the score of a crop that is no candidate
DECAY_POSITIONS = (0.75, 3.0)  # the time in which a simulated room's energy falls by a factor of e
NOISE_DECADES = (-4.0, -1.5)  # simulated noise is 15 to 40 dB below the speech


def crop_samples(settings: SpeakerSettings) -> int:
    return round_up(round(settings.crop * SAMPLE_RATE), Voice.hop)


class SpeakerContrast(Objective):
    """No speaker label is used: the negatives are the batch's other windows."""

    model: Voice
    settings: SpeakerSettings

    @property
    def encoder(self) -> SpeakerEncoder:
        assert self.model.encoder
        return self.model.encoder

    def output_layers(self) -> list[nn.Module]:
        return [self.encoder.head]

    def forward(self, batch: Inputs) -> Totals:
        crops = self._two_crops(batch.heard, batch.lengths)
        with torch.autocast(crops.device.type, enabled=False):
            power = self.model.spectrogram(crops)
            masks = self.model.masks(power)
            mels = self.encoder.filterbank(power)
            if self.training:
                mels = self._in_another_channel(mels, masks.counted)
        activations = self.encoder.activations(mels, masks)
        embeddings = self.encoder(self.encoder.statistics(activations, masks.counted))
        with torch.autocast(crops.device.type, enabled=False):
            early, late = map(gather, embeddings.chunk(2))
            return self._infonce(torch.cat([early, late]), is_usable=gather(batch.lengths > 0).repeat(2))

    def _two_crops(self, audio: Tensor, lengths: Tensor) -> Tensor:
        """Every window's early crop, then every window's late one. They are placed by where speech is."""
        hop = self.model.hop
        size = crop_samples(self.settings)
        energy = audio.unflatten(1, (-1, hop)).norm(dim=2, keepdim=True).square()
        speech_so_far = speech_weights(energy)[..., 0].cumsum(1)
        early, late = 0.1 + 0.2 * torch.rand(2, len(audio), 1, device=audio.device)
        rows = torch.arange(len(audio), device=audio.device)
        crops = []
        for share in (early, 1 - late):
            centres = hop * (speech_so_far < share * speech_so_far[:, -1:]).sum(1)
            starts = (centres - size // 2).minimum(lengths - size).clamp(min=0)
            crops.append(audio.unfold(1, size, 1)[rows, starts])
        return torch.cat(crops)

    def _in_another_channel(self, mels: Tensor, speech: Tensor) -> Tensor:
        """A room, noise, a microphone and a line, simulated on the mel energies."""
        settings = self.settings
        filterbank = self.encoder.filterbank
        crops, positions, _ = mels.shape

        def uniform(low: float, high: float) -> Tensor:
            return mels.new_empty(crops, 1, 1).uniform_(low, high)

        times = torch.arange(positions, device=mels.device)
        delay = times[:, None] - times
        decay = uniform(*DECAY_POSITIONS)
        echoes = (delay > 0) * (-delay.clamp(0, 30) / decay).exp() / decay
        wetness = uniform(0, 1) * (uniform(0, 1) < settings.reverb)
        mels = mels + wetness * (echoes @ mels)

        spectrum = masked_mean(mels, speech).sqrt() * filterbank.random_equaliser(crops, 1)
        level = masked_mean(mels, speech).mean(2, keepdim=True) * 10 ** uniform(*NOISE_DECADES)
        noise = level * F.normalize(spectrum, p=1, dim=2) * spectrum.shape[2]
        mels = mels + noise * (uniform(0, 1) < settings.noise) * (0.3 + 1.4 * torch.rand_like(mels))

        line = filterbank.random_telephone(crops // 2, settings.telephone).repeat(2, 1, 1)
        return mels * (filterbank.random_equaliser(crops, settings.equalisation) * line)

    def _infonce(self, embeddings: Tensor, is_usable: Tensor) -> Totals:
        numbers = torch.arange(len(embeddings), device=embeddings.device)
        partners = numbers.roll(len(numbers) // 2)
        is_candidate = is_usable & (numbers != numbers[:, None])
        cosines = embeddings @ embeddings.T
        with_margin = cosines - self.settings.margin * (numbers == partners[:, None])
        scores = torch.where(is_candidate, self.settings.scale * with_margin, EXCLUDED)
        losses = -scores.log_softmax(1).gather(1, partners[:, None])[:, 0]
        is_correct = torch.where(is_candidate, cosines, EXCLUDED).argmax(1) == partners

        count = is_usable.sum()
        negatives = (count - 2).clamp(min=0)
        # Equal embeddings give this loss: the margin makes each negative count for more than the positive.
        chance = (1 + negatives * math.exp(self.settings.scale * self.settings.margin)).log()
        return {
            "loss": total((losses * is_usable).sum(), count),
            "loss.chance": total(count * chance, count),
            "accuracy": total((is_correct & is_usable).sum(), count),
            "accuracy.chance": total(count / (negatives + 1), count),
        }
