"""Each network's settings. They are stored with its weights, so a default never changes.

A position is one step of a network's own time axis, `stride` frames long.
"""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from cpc_speech.model.settings import FRAME, HEADS, MEL_REACH, MELS, WAVEFORM_STRIDES, Fact, Settings

Context = Literal["lstm", "gru", "transformer", "convolution", "average"]
NormaliseOver = Literal["audible", "speech"]


class CPCSettings(Settings):
    frontend: Literal["logmel", "centred", "waveform"] = "logmel"
    """80 log-mels, mean-normalised cepstra (centred) or the waveform, as the input of the encoder"""
    normalise_over: NormaliseOver = "audible"
    """the frames whose mean the centred front end removes; speech also removes a DC offset"""
    cepstra: int = Field(0, ge=0, le=MELS)
    """cepstral coefficients that the encoder takes; 0 gives it the whole spectrum"""
    stride: Annotated[int, Fact.TASK] = Field(1, ge=1, le=8)
    """frames of 10 ms per position inside the network; features always come at 100 a second"""
    width: int = Field(256, ge=1, le=8192)
    """channels of the encoder"""
    frame_layers: int = Field(0, ge=0, le=64)
    """per-frame layers after the encoder's convolutions"""
    norm: bool = False
    """apply layer normalisation in every encoder layer"""
    context: Context = "lstm"
    """the kind of context network"""
    context_dim: int = Field(256, ge=1, le=8192)
    """width of the context network"""
    context_layers: int = Field(1, ge=1, le=64)
    """depth of the context network"""
    span: int = Field(64, ge=1, le=4096)
    """positions that a transformer or average context looks back over, the current one included"""
    dropout: Annotated[float, Fact.TRAINING_ONLY] = Field(0, ge=0, lt=1)
    """dropout on the context network's input"""
    slow_dim: Annotated[int, Fact.TASK] = Field(0, ge=0, le=8192)
    """width of a slow branch, which learns what stays the same, such as the speaker; 0 leaves it out"""
    slow_span: int = Field(200, ge=1, le=4096)
    """positions that the slow branch averages over"""
    slow_gain: PositiveFloat = 0.1
    """the slow branch's scale in the features; small, so that distances between frames follow the phones"""
    mel_floor: PositiveFloat = 1e-6
    """added to the mel energies of the logmel front end before their logarithm"""

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.context == "transformer" and self.context_dim % HEADS:
            raise ValueError(f"context_dim must be a multiple of {HEADS} for a transformer")
        return self

    @property
    def uses_cepstra(self) -> bool:
        return self.frontend == "logmel" and self.cepstra > 0

    @property
    def hop(self) -> int:
        """Samples per position."""
        return FRAME * self.stride

    @property
    def strides(self) -> tuple[int, ...]:
        """Of the encoder's convolutions. Each kernel is twice its stride."""
        if self.frontend != "waveform":
            return (self.stride,)
        return WAVEFORM_STRIDES if self.stride == 1 else (*WAVEFORM_STRIDES, self.stride)

    @property
    def reach(self) -> tuple[int, int]:
        """Samples before and after a position's own that its encoding depends on."""
        is_waveform = self.frontend == "waveform"
        hop = 1 if is_waveform else FRAME
        before = after = 0 if is_waveform else MEL_REACH
        for stride in self.strides:
            before += (stride + 1) // 2 * hop
            after += stride // 2 * hop
            hop *= stride
        return before, after

    @property
    def branches(self) -> dict[str, Self]:
        """The settings of each encoder and context network that runs on the front end's output."""
        if not self.slow_dim:
            return {"main": self}
        slow = {
            "width": max(1, self.width // 2),
            "frame_layers": min(self.frame_layers, 1),
            "cepstra": 0,
            "context": "average",
            "context_dim": self.slow_dim,
            "span": self.slow_span,
            "dropout": 0.0,
        }
        return {"main": self, "slow": self.model_copy(update=slow)}


class StudentSettings(Settings):
    layers: int = Field(5, ge=1, le=64)
    """residual convolution blocks of the student"""
    width: int = Field(128, ge=1, le=8192)
    """channels of the student"""
    attention: bool = False
    """give the student one layer of self-attention, halfway up"""
    cepstra: int = Field(20, ge=1, le=40)
    """mean-normalised cepstral coefficients that the student takes"""
    normalise_over: NormaliseOver = "audible"
    """the frames that count in the student's statistics and attention; speech also removes a DC offset"""
    stride: Annotated[int, Fact.TASK] = Field(2, ge=1, le=8)
    """frames of 10 ms per position of the student"""
    vtlp: Annotated[float, Fact.TRAINING_ONLY, Fact.TASK] = Field(0.25, ge=0, le=0.5)
    """vocal tract length perturbation in training: frequencies are scaled by up to e to this power"""
    equalisation: Annotated[float, Fact.TRAINING_ONLY, Fact.TASK] = Field(0.5, ge=0, le=3)
    """the strength of a random equaliser on the student's input in training"""
    telephone: Annotated[float, Fact.TRAINING_ONLY, Fact.TASK] = Field(0, ge=0, le=1)
    """the share of training windows that the student hears through a telephone's band"""
    posterior_temperature: PositiveFloat = 2.0
    """the softmax temperature of the cluster posteriors in the layer phones"""
    hidden_gain: NonNegativeFloat | None = 0.5
    """the norm of the hidden state in the layer phones, where the head's output has 1; None leaves it out"""
    hidden_whitening: float = Field(0, ge=0, le=1)
    """how far that hidden state is whitened over the training audio; 0 standardises it per utterance"""
    detail_gain: NonNegativeFloat = 0.5
    """the norm of the cepstra that the layer phones carries for fine detail"""
    detail_cepstra: int = Field(13, ge=1, le=40)
    """how many cepstra the layer phones carries"""

    @model_validator(mode="after")
    def _detail_is_of_the_input(self) -> Self:
        if self.detail_cepstra > self.cepstra:
            raise ValueError("detail_cepstra cannot exceed student.cepstra")
        return self

    @property
    def hop(self) -> int:
        """Samples per position."""
        return FRAME * self.stride


class VoiceSettings(Settings):
    layers: int = Field(2, ge=0, le=64)
    """residual convolution blocks of the speaker encoder"""
    width: int = Field(128, ge=1, le=8192)
    """channels of the speaker encoder"""
    embedding_dim: int = Field(128, ge=0, le=2048)
    """the size of the speaker encoder's embedding, which is the first part of the layer voice"""
    components: int = Field(128, ge=1, le=2048)
    """Gaussians in the mixture whose supervector is the second part of the layer voice"""
    supervector_dim: int = Field(200, ge=0, le=2048)
    """the principal axes of that supervector that are kept; 0 leaves the mixture out"""
    supervector_gain: PositiveFloat = 1.0
    """the norm of the supervector in the layer voice, where the embedding has norm 1"""
    normalise_over: NormaliseOver = "speech"
    """the frames from which the voice takes an utterance's level; speech also removes a DC offset"""

    @model_validator(mode="after")
    def _has_an_output(self) -> Self:
        if not self.embedding_dim and not self.supervector_dim:
            raise ValueError("embedding_dim and voice.supervector_dim cannot both be 0")
        return self


class FrozenSourceSettings(Settings):
    """These come from `checkpoint` and `layer`, and are no section of a config."""

    checkpoint: str
    layer: list[str]
    precision: Literal["bf16", "fp32"]
    sha256: str
    source_dim: int
    axes: int
