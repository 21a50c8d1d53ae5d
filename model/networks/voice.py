"""The voice: who speaks around each frame. It joins a trained speaker encoder and a GMM supervector."""

from collections.abc import Iterable
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpc_speech.model.features.extractor import repeat_frames
from cpc_speech.model.layers.blocks import Blocks, layer_norm
from cpc_speech.model.layers.masks import FrameMasks, frame_masks
from cpc_speech.model.layers.products import Linear
from cpc_speech.model.layers.spectrum import Filterbank, Spectrogram, mean_normalised_log
from cpc_speech.model.layers.supervector import Speech, Supervector
from cpc_speech.model.networks.base import Network
from cpc_speech.model.networks.settings import VoiceSettings
from cpc_speech.model.settings import FRAME, MEL_REACH, Layer

# Part of the stored format.
STRIDE = 2  # every second frame is heard
BLOCK = 10  # positions that share one vector: 200 ms
SPAN = 21  # blocks that a vector is pooled over: 4.2 s
BANDS = 80
EXPANSION = 3  # of the channels, before pooling


class SpeakerEncoder(nn.Module):
    """Mean-normalised log-mels, a body, statistics pooling and a linear map, as in x-vectors."""

    def __init__(self, settings: VoiceSettings, body: nn.Module) -> None:
        super().__init__()
        self.filterbank = Filterbank(BANDS, 20, 7600)
        self.input = Linear(BANDS, settings.width)
        self.body = body
        self.expand = Linear(settings.width, EXPANSION * settings.width)
        self.head = Linear(2 * EXPANSION * settings.width, settings.embedding_dim)

    def activations(self, mels: Tensor, masks: FrameMasks) -> Tensor:
        """`[batch, positions, channels]`, from mel energies."""
        with torch.autocast(mels.device.type, enabled=False):
            logs = mean_normalised_log(mels, masks) / 2
        return self.expand(layer_norm(self.body(self.input(logs), masks.padding))).relu()

    def statistics(self, activations: Tensor, weights: Tensor) -> Tensor:
        """Summed over the second last axis: the activations, their squares, and the weights."""
        row = weights.transpose(-1, -2).to(activations.dtype)
        sums = [row @ activations, row @ activations.square(), row.sum(-1, keepdim=True)]
        return torch.cat(sums, -1)[..., 0, :].float()

    def forward(self, statistics: Tensor) -> Tensor:
        """Embeddings of unit length."""
        moments = statistics[..., :-1] / statistics[..., -1:].clamp(min=1)
        mean, mean_square = moments.split(self.expand.out_features, -1)
        deviation = (mean_square - mean.square()).clamp(min=1e-4).sqrt()
        return F.normalize(self.head(layer_norm(torch.cat([mean, deviation], -1))).float(), dim=-1)


class Voice(Network):
    part = "voice"
    settings_type = VoiceSettings
    settings: VoiceSettings
    layers = ("voice",)
    hop = STRIDE * FRAME
    reach = (MEL_REACH, MEL_REACH)

    def __init__(self, settings: VoiceSettings) -> None:
        super().__init__(settings)
        self.spectrogram = Spectrogram(remove_offset=settings.normalise_over == "speech", every=STRIDE)
        self.encoder = None
        self.supervector = None
        if settings.embedding_dim:
            self.encoder = SpeakerEncoder(settings, self.make_body(settings))
            self.inner_layers += ("voice.embedding",)
        if settings.supervector_dim:
            self.supervector = Supervector(settings.components, settings.supervector_dim)
            self.inner_layers += ("voice.supervector",)

    def make_body(self, settings: VoiceSettings) -> nn.Module:
        """Called as `body(x, padding_mask)`, on `[batch, positions, width]` and `[batch, positions, 1]`."""
        return Blocks(settings.width, settings.layers)

    @property
    def learnt_speaker_layer(self) -> str:
        return self.inner_layers[0]

    def dim(self, layer: Layer = None) -> int:
        widths = {
            "voice": self.settings.embedding_dim + self.settings.supervector_dim,
            "voice.embedding": self.settings.embedding_dim,
            "voice.supervector": self.settings.supervector_dim,
        }
        return widths[self.layer_named(layer)]

    def untrained(self) -> Self:
        twin = super().untrained()
        if twin.supervector and self.supervector:
            twin.supervector.scale_like(self.supervector)
        return twin

    def listen(self, audio: Tensor) -> tuple[Tensor, FrameMasks]:
        """Power spectra and their masks, padded to whole blocks."""
        power = self.spectrogram(audio)
        power = F.pad(power, (0, 0, 0, (BLOCK - power.shape[1] % BLOCK) % BLOCK))
        return power, self.masks(power)

    def masks(self, power: Tensor) -> FrameMasks:
        return frame_masks(power, self.settings.normalise_over, count_pauses=False)

    def fit_supervector(self, batches: Iterable[Tensor]) -> None:
        if self.supervector:
            self.supervector.fit(self.supervector.speech(*self.listen(audio)) for audio in batches)

    def frames(self, audio: Tensor, layer: str) -> Tensor:
        with torch.autocast(audio.device.type, enabled=False):
            power, masks = self.listen(audio)
            vectors = []
            if self.encoder and layer != "voice.supervector":
                activations = self.encoder.activations(self.encoder.filterbank(power), masks)
                statistics = self.encoder.statistics(_in_blocks(activations), _in_blocks(masks.counted))
                vectors.append(self.encoder(_sum_nearby(statistics)))
            if self.supervector and layer != "voice.embedding":
                cepstra, is_speech = self.supervector.speech(power, masks)
                statistics = self.supervector.statistics(Speech(_in_blocks(cepstra), _in_blocks(is_speech)))
                vectors.append(self.supervector(_sum_nearby(statistics)))
            if len(vectors) > 1:
                vectors[1] = self.settings.supervector_gain * F.normalize(vectors[1], dim=2)
            return repeat_frames(torch.cat(vectors, 2), BLOCK * STRIDE)


def _in_blocks(x: Tensor) -> Tensor:
    return x.reshape(x.shape[0], -1, BLOCK, int(x.shape[2]))


def _sum_nearby(statistics: Tensor) -> Tensor:
    """Each block's statistics, with those of the blocks within its span."""
    numbers = torch.arange(statistics.shape[1], device=statistics.device)
    is_near = ((numbers[:, None] - numbers).abs() <= SPAN // 2).float()
    return (is_near @ statistics.flatten(2)).view_as(statistics)
