"""Each objective's settings."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from cpc_speech.model.networks.settings import CPCSettings
from cpc_speech.model.settings import Settings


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
    """the pool that negatives are drawn from; a slow branch always draws from the batch"""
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

    def skipped(self, model: CPCSettings) -> int:
        """Positions between a context and its first target."""
        return math.ceil(sum(model.reach) / model.hop) if self.offset == "auto" else self.offset

    def branches(self, model: CPCSettings) -> dict[str, Self]:
        """The loss of each of the network's branches."""
        main = self.model_copy(update={"offset": self.skipped(model)})
        if not model.slow_dim:
            return {"main": main}
        # Far from the context, little but the speaker and the room can still be predicted.
        slow = type(self)(
            steps=1,
            offset=self.skipped(model) + self.steps - 1,
            negatives=self.negatives,
            negatives_from="batch",
            target_dim=model.slow_dim,
            temperature=0.5,
            dropout=0,
        )
        return {"main": main, "slow": slow}


class ClusterSettings(Settings):
    count: int = Field(256, ge=2, le=8192)
    """k-means clusters of the teacher's frames that the student predicts"""
    rounds: int = Field(3, ge=1, le=64)
    """rounds of the student, each with a new teacher and new clusters"""
    temperature: float = Field(0.05, ge=0.02)
    """the softmax temperature of the soft targets, which are cosines to the centroids"""
    mask: float = Field(0.4, ge=0, lt=1)
    """the share of the student's input that a time mask hides, in short spans"""
    unmasked_weight: float = Field(0.3, gt=0)
    """the weight of an unmasked position in the loss, where a masked one has 1"""


class DistilSettings(Settings):
    axes: int = Field(192, ge=1, le=2048)
    """principal axes of the teacher's frames that are cached, and that the student learns"""
    whitening: float = Field(0.75, ge=0, le=1)
    """each axis is divided by its standard deviation to this power; 0 leaves the frames as they are"""


class SpeakerSettings(Settings):
    batch_size: Annotated[int, Field(ge=2, le=2048)] = 64
    """utterances per batch and process in the stage voice; each gives two crops"""
    learning_rate: PositiveFloat = 2e-3
    """the peak learning rate of the stage voice, which always uses Muon and the linear schedule"""
    crop: float = Field(1.6, ge=0.1, le=6)
    """the length of a crop, in seconds"""
    margin: float = Field(0.1, ge=0, le=1)
    """subtracted from the cosine of the two crops that belong together"""
    scale: PositiveFloat = 15
    """cosines are multiplied by this before the softmax"""
    reverb: float = Field(0.5, ge=0, le=1)
    """the share of crops that get a simulated room"""
    noise: float = Field(0.5, ge=0, le=1)
    """the share of crops that get simulated noise"""
    equalisation: float = Field(0.3, ge=0, le=3)
    """the strength of the random equaliser that simulates a microphone"""
    telephone: float = Field(0.3, ge=0, le=1)
    """the share of utterances that are heard through a telephone's band"""


class FinetuneSettings(Settings):
    targets: Literal["characters", "tokens", "classes"] | None = None
    """what to predict; spaces separate tokens; None is characters for transcripts, otherwise classes"""
    frozen: bool = False
    """train only the head, which is the layers that fine-tuning adds"""
    head_share: float = Field(0, ge=0, lt=1)
    """the share of the run in which only the head trains, before the pretrained network joins it"""
    model_rate: float = Field(0.3, gt=0, le=1)
    """the pretrained network's learning rate, as a share of the head's"""
    layers: int = Field(6, ge=0, le=64)
    """residual convolution blocks in the head; 0 leaves a linear head"""
    width: int = Field(192, ge=1, le=8192)
    """channels of the head"""
    dropout: float = Field(0.1, ge=0, lt=1)
    """dropout before each layer of the head"""
    mask: float = Field(0.15, ge=0, lt=1)
    """the share of the head's input that a time mask hides, in short spans"""
