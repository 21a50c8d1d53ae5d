"""Settings of the network and its loss. Defaults are neutral: each extra is off.

A position is one output of the encoder, `model.stride` frames long.
"""

from typing import Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

SAMPLE_RATE = 16_000
FRAME = 160  # samples per frame of features
FRAMES_PER_SECOND = SAMPLE_RATE // FRAME
MELS, MEL_WINDOW = 80, 400
MEL_REACH = (MEL_WINDOW - FRAME) // 2
WAVEFORM_STRIDES = (5, 4, 2, 2, 2)
HEADS = 8

PRETRAINED = "pretrained"

Layer = str | None  # one of a model's `layers`; None is the first, its best for phones
Context = Literal["lstm", "gru", "transformer", "convolution", "average"]


class Settings(BaseModel):
    """A field's docstring is its line of help."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )


class ModelSettings(Settings):
    frontend: Literal["logmel", "centred", "waveform"] = "logmel"
    """80 log-mels; cepstra less their utterance's mean; or the CPC paper's convolutions over the waveform"""
    cepstra: int = Field(0, ge=0, le=MELS)
    """cepstral coefficients that the main branch takes; 0 gives it the whole spectrum"""
    stride: int = Field(1, ge=1, le=8)
    """frames of 10 ms per position inside the network; features always come at 100 a second"""
    width: int = Field(256, ge=1, le=8192)
    """channels of the encoder"""
    frame_layers: int = Field(0, ge=0, le=64)
    """per-frame layers after the encoder's convolutions"""
    norm: bool = False
    """normalise each frame's channels in every encoder layer"""
    context: Context = "lstm"
    """the context network"""
    context_dim: int = Field(256, ge=1, le=8192)
    """width of the context network"""
    context_layers: int = Field(1, ge=1, le=64)
    """depth of the context network"""
    span: int = Field(64, ge=1, le=4096)
    """positions that a transformer or average context looks back over, the current one included"""
    dropout: float = Field(0, ge=0, lt=1)
    """dropout on the context network's input"""
    voice_dim: int = Field(0, ge=0, le=8192)
    """features from a second branch that learns who is speaking; 0 leaves it out"""
    voice_span: int = Field(200, ge=1, le=4096)
    """positions that the voice branch averages over"""
    voice_gain: PositiveFloat = 0.1
    """the voice branch's scale in the features; small, so that distances between frames follow the phones"""
    mel_floor: PositiveFloat = 1e-6
    """added to the mel energies before their logarithm"""
    student_layers: int = Field(0, ge=0, le=64)
    """depth of a student that learns clusters after CPC and gives the layer phones; 0 is CPC alone"""
    student_width: int = Field(128, ge=1, le=8192)
    """its channels"""
    student_attention: bool = False
    """give it one layer of attention"""
    student_cepstra: int = Field(20, ge=1, le=40)
    """the cepstra that it takes"""
    clusters: int = Field(256, ge=2, le=8192)
    """the clusters that it predicts"""
    posterior_temperature: PositiveFloat = 2.0
    """softens its posteriors in the layer phones"""
    hidden_gain: NonNegativeFloat = 0.5
    """the length of its hidden state in that layer, where the posteriors have length 1"""
    detail_gain: NonNegativeFloat = 0.5
    """the length of the cepstra there"""
    detail_cepstra: int = Field(13, ge=1, le=40)
    """their number"""
    voice_components: int = Field(128, ge=1, le=2048)
    """Gaussians in the mixture behind a student's layer voice"""
    embedding_dim: int = Field(200, ge=1, le=2048)
    """the width of that layer, and so of embed's vectors"""

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.context == "transformer" and self.context_dim % HEADS:
            raise ValueError(f"context_dim must be a multiple of {HEADS} for a transformer")
        if self.detail_cepstra > self.student_cepstra:
            raise ValueError("detail_cepstra cannot exceed student_cepstra")
        return self

    @property
    def streams(self) -> bool:
        return self.frontend != "centred" and not self.student_layers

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
        hop, before = (1, 0) if self.frontend == "waveform" else (FRAME, MEL_REACH)
        after = before
        for stride in self.strides:
            before += (stride + 1) // 2 * hop
            after += stride // 2 * hop
            hop *= stride
        return before, after

    @property
    def branches(self) -> dict[str, Self]:
        """The networks that run side by side on the front end's output."""
        if not self.voice_dim:
            return {"main": self}
        # Its output is narrow because a linear probe overfits to many dimensions of speaker.
        sizes = {"width": max(1, self.width // 2), "context_dim": self.voice_dim, "span": self.voice_span}
        voice = sizes | {
            "frame_layers": min(self.frame_layers, 1),
            "context": "average",
            "cepstra": 0,
            "dropout": 0.0,
        }
        return {"main": self, "voice": self.model_copy(update=voice)}


class LossSettings(Settings):
    predictor: Literal["linear", "convolution", "transformer", "shared_transformer"] = "linear"
    """a linear map per step, alone or after one shared layer; transformer is one such layer per step"""
    steps: int = Field(12, ge=1, le=256)
    """how many future positions are predicted"""
    offset: NonNegativeInt | Literal["auto"] = 0
    """positions skipped before the first target; auto skips those whose audio overlaps the context's"""
    negatives: PositiveInt = 128
    """negatives per prediction, or every other position of the pool where that is fewer"""
    negatives_from: Literal["window", "speaker", "batch"] = "batch"
    """the pool of the main branch's negatives; the voice branch's is the batch"""
    target_dim: int = Field(0, ge=0, le=8192)
    """project targets to this width; 0 predicts the encoder's output itself"""
    temperature: PositiveFloat = 1.0
    """scores are dot products divided by this"""
    feedforward: int = Field(2048, ge=1, le=65536)
    """hidden width of a transformer predictor"""
    positions: int = Field(0, ge=0, le=4096)
    """a transformer predictor's learned relative positions, as in CPC_audio; 0 is PyTorch's layer"""
    dropout: float = Field(0, ge=0, lt=1)
    """dropout on a linear predictor's input, or within a transformer predictor"""
    cpc_share: float = Field(0.3, gt=0, lt=1)
    """with a student: the share of the run that CPC takes first"""
    rounds: int = Field(3, ge=1, le=64)
    """the student's rounds, each with new clusters"""
    softness: float = Field(0.05, ge=0.02)
    """the temperature of its targets, which are cosines to the clusters"""
    mask: float = Field(0.4, ge=0, lt=1)
    """the share of its input that is hidden in short spans"""
    unmasked_weight: float = Field(0.3, gt=0)
    """how much the other positions count in its loss"""
    warp: float = Field(0.25, ge=0, le=0.5)
    """its input's frequencies are scaled by up to e to this power"""
    colour: float = Field(0.5, ge=0, le=3)
    """the strength of the random equalisation of its input"""

    def skipped(self, model: ModelSettings) -> int:
        return -(-sum(model.reach) // model.hop) if self.offset == "auto" else self.offset

    def branches(self, model: ModelSettings) -> dict[str, Self]:
        """The loss of each of the model's branches."""
        main = self.model_copy(update={"offset": self.skipped(model)})
        if not model.voice_dim:
            return {"main": main}
        # Far from the context, little but the voice and the room can still be predicted.
        voice = type(self)(
            steps=1,
            offset=self.skipped(model) + self.steps - 1,
            negatives=self.negatives,
            negatives_from="batch",
            target_dim=model.voice_dim,
            temperature=0.5,
            dropout=0,
        )
        return {"main": main, "voice": voice}


class FinetuneSettings(Settings):
    targets: Literal["characters", "tokens", "classes"] | None = None
    """what to predict; spaces separate tokens; None is characters for transcripts, otherwise classes"""
    frozen: bool = False
    """train only the added layers"""
    model_rate: float = Field(0.5, gt=0, le=1)
    """the pretrained layers' learning rate, as a share of the added ones'"""
    layers: int = Field(6, ge=0, le=64)
    """residual convolutions added on top; 0 leaves a linear head"""
    width: int = Field(192, ge=1, le=8192)
    """their channels"""
    dropout: float = Field(0.05, ge=0, lt=1)
    """dropout before each of them"""
    mask: float = Field(0.05, ge=0, lt=1)
    """the share of their input that is hidden in short spans"""
