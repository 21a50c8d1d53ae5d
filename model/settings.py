"""Settings of the network and its loss. The defaults are the default recipe."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

SAMPLE_RATE = 16_000
FRAME = 160  # samples per frame of features
FRAMES_PER_SECOND = SAMPLE_RATE // FRAME
MELS, MEL_WINDOW = 80, 400
WAVEFORM_STRIDES = (5, 4, 2, 2, 2)
HEADS = 8

Layer = Literal["context", "encoder"]
Context = Literal["lstm", "gru", "transformer", "average"]


class Settings(BaseModel):
    """A field's docstring is its line of help."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )


class ModelSettings(Settings):
    frontend: Literal["logmel", "waveform"] = "logmel"
    """80 log-mels, or the CPC paper's five convolutions over the waveform"""
    cepstra: int = Field(16, ge=0, le=MELS)
    """cepstral coefficients of the log-mels that the main stream hears; 0 gives it the log-mels"""
    stride: int = Field(2, ge=1, le=8)
    """frames of 10 ms per step inside the network; features always come at 100 a second"""
    width: int = Field(256, ge=1, le=8192)
    """channels of the encoder"""
    frame_layers: int = Field(2, ge=0, le=64)
    """per-frame layers after the encoder's convolutions"""
    norm: bool = True
    """normalise each frame's channels in every encoder layer"""
    context: Context = "lstm"
    """the context network"""
    context_dim: int = Field(256, ge=1, le=8192)
    """width of the context network"""
    context_layers: int = Field(1, ge=1, le=64)
    """depth of the context network"""
    span: int = Field(64, ge=1, le=4096)
    """steps that a transformer or average context looks back over, the current one included"""
    dropout: float = Field(0.2, ge=0, lt=1)
    """dropout on the context network's input"""
    voice_dim: int = Field(20, ge=0, le=8192)
    """features from a second stream that learns who is speaking; 0 leaves it out"""
    voice_span: int = Field(200, ge=1, le=4096)
    """steps that the voice stream averages over"""

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.context == "transformer" and self.context_dim % HEADS:
            raise ValueError(f"context_dim must be a multiple of {HEADS} for a transformer")
        return self

    @property
    def hears_cepstra(self) -> bool:
        return self.frontend == "logmel" and self.cepstra > 0

    @property
    def hop(self) -> int:
        """Samples per step."""
        return FRAME * self.stride

    @property
    def strides(self) -> tuple[int, ...]:
        """Of the encoder's convolutions. Each kernel is twice its stride."""
        if self.frontend == "logmel":
            return (self.stride,)
        return WAVEFORM_STRIDES if self.stride == 1 else (*WAVEFORM_STRIDES, self.stride)

    @property
    def reach(self) -> tuple[int, int]:
        """Samples before and after a step's own that its encoding depends on."""
        hop, before = (FRAME, (MEL_WINDOW - FRAME) // 2) if self.frontend == "logmel" else (1, 0)
        after = before
        for stride in self.strides:
            before += (stride + 1) // 2 * hop
            after += stride // 2 * hop
            hop *= stride
        return before, after

    @property
    def streams(self) -> dict[str, Self]:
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
    predictor: Literal["linear", "transformer", "shared_transformer"] = "linear"
    """one linear map per step, one transformer layer per step, or one layer shared by linear maps"""
    steps: int = Field(4, ge=1, le=256)
    """how many future steps are predicted"""
    offset: NonNegativeInt | Literal["auto"] = 2
    """steps skipped before the first target; auto skips those whose audio overlaps the context's"""
    negatives: PositiveInt = 128
    """negatives per prediction, or every other step of the pool where that is fewer"""
    negatives_from: Literal["window", "speaker", "batch"] = "window"
    """the pool of the main stream's negatives; the voice stream's is the batch"""
    target_dim: int = Field(64, ge=0, le=8192)
    """project targets to this width; 0 predicts the encoder's output itself"""
    temperature: PositiveFloat = 8.0
    """scores are dot products divided by this"""
    feedforward: int = Field(2048, ge=1, le=65536)
    """hidden width of a transformer predictor"""
    dropout: float = Field(0.35, ge=0, lt=1)
    """dropout on a linear predictor's input, or within a transformer predictor"""

    def skipped(self, model: ModelSettings) -> int:
        return -(-sum(model.reach) // model.hop) if self.offset == "auto" else self.offset

    def streams(self, model: ModelSettings) -> dict[str, Self]:
        """The loss of each of the model's streams."""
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
