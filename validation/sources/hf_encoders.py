"""The two kinds of Hugging Face speech encoder, each cut off at one layer.

Both map `[samples]` to `[frames, dim]`, where frame t is centred on samples `t * hop` to `(t + 1) * hop`.
Neither reads `hidden_states`, whose last entry differs between versions of transformers.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cpc_speech.model.settings import SAMPLE_RATE


def _round_up(samples: int, multiple: int) -> int:
    return math.ceil(samples / multiple) * multiple


class WaveformEncoder:
    """wav2vec 2.0 and its relatives: convolutions over the waveform, then a transformer."""

    MODEL_TYPES = (
        "wav2vec2",
        "wav2vec2-conformer",
        "hubert",
        "wavlm",
        "data2vec-audio",
        "unispeech",
        "unispeech-sat",
        "sew",
        "sew-d",
    )
    longest_input = None

    @staticmethod
    def model_class() -> Any:
        from transformers import AutoModel

        return AutoModel

    def __init__(self, model: Any, preprocessor: Any, layer: int) -> None:
        self.model = model
        self.preprocessor = preprocessor
        config = model.config
        self._cut_off(layer)

        convolution_hop = math.prod(config.conv_stride)
        receptive_field = 1
        for kernel, stride in zip(config.conv_kernel[::-1], config.conv_stride[::-1], strict=True):
            receptive_field = (receptive_field - 1) * stride + kernel
        self.overlap = receptive_field - convolution_hop

        # SEW pools frames before its transformer, and restores their rate only in its last layer.
        self.transformer_hop = convolution_hop * getattr(config, "squeeze_factor", 1)
        self.hop = convolution_hop if layer == config.num_hidden_layers else self.transformer_hop

    def _cut_off(self, layer: int) -> None:
        config = self.model.config
        encoder = self.model.encoder
        layers = encoder.encoder.layer if config.model_type == "sew-d" else encoder.layers
        del layers[layer:]
        self.model.adapter = None  # follows the encoder in some models, at a lower rate
        if layer == config.num_hidden_layers:
            return
        if hasattr(encoder, "upsample"):
            encoder.upsample = nn.Identity()
        # In the other encoders, the module of this name comes before the layers.
        if type(encoder).__name__.endswith(("StableLayerNorm", "ConformerEncoder")):
            encoder.layer_norm = nn.Identity()

    def __call__(self, audio: np.ndarray) -> Tensor:
        normalised = self.preprocessor(audio, sampling_rate=SAMPLE_RATE).input_values[0]
        length = len(audio)
        if self.model.dtype != torch.float32:  # oneDNN plans its kernels anew for each length
            length = _round_up(length, SAMPLE_RATE // 2)
        length = _round_up(length, self.transformer_hop)

        before = self.overlap // 2
        after = self.overlap - before + length - len(audio)
        padded = torch.from_numpy(np.pad(normalised, (before, after)))
        inputs = padded[None].to(self.model.device, self.model.dtype)
        return self.model(inputs).last_hidden_state[0]


class WhisperEncoder:
    """Whisper's encoder, on the audio's own length and not on the 30 s that it was trained with."""

    MODEL_TYPES = ("whisper",)
    SILENCE = SAMPLE_RATE  # follows the audio, as it nearly always did in training

    @staticmethod
    def model_class() -> Any:
        from transformers.models.whisper import modeling_whisper

        class WithoutDecoder(modeling_whisper.WhisperPreTrainedModel):
            def __init__(self, config: Any) -> None:
                super().__init__(config)
                self.encoder = modeling_whisper.WhisperEncoder(config)
                self.post_init()

        return WithoutDecoder

    def __init__(self, model: Any, preprocessor: Any, layer: int) -> None:
        self.model = model
        self.preprocessor = preprocessor
        self.hop = 2 * preprocessor.hop_length
        self.longest_input = model.config.max_source_positions * self.hop
        del model.encoder.layers[layer:]
        if layer < model.config.encoder_layers:
            model.encoder.layer_norm = nn.Identity()

    def __call__(self, audio: np.ndarray) -> Tensor:
        length = min(_round_up(len(audio) + self.SILENCE, SAMPLE_RATE), self.longest_input)
        # Whisper centres frame t on sample `t * hop`. Dropping one spectrum moves it on by half a hop.
        spectra = self.preprocessor(
            audio, sampling_rate=SAMPLE_RATE, max_length=length + self.hop // 2, return_tensors="pt"
        ).input_features[:, :, 1:]

        # These are the steps of the encoder's own `forward`, which refuses any length but 30 s.
        encoder = self.model.encoder
        x = spectra.to(self.model.device, self.model.dtype)
        x = nn.functional.gelu(encoder.conv1(x))
        x = nn.functional.gelu(encoder.conv2(x)).transpose(1, 2)
        x = x + encoder.embed_positions.weight[: x.shape[1]]
        for layer in encoder.layers:
            output = layer(x, None, layer_head_mask=None)
            x = output[0] if isinstance(output, tuple) else output  # a tuple before transformers 5
        return encoder.layer_norm(x)[0]
