"""What all settings share: their base class, the facts that stand with a key, and the audio's units."""

import math
import re
from dataclasses import dataclass
from enum import Enum, auto

from pydantic import BaseModel, ConfigDict

SAMPLE_RATE = 16_000
FRAME = 160  # samples per frame of features
FRAMES_PER_SECOND = SAMPLE_RATE // FRAME
MELS = 80
MEL_WINDOW = 400
MEL_REACH = (MEL_WINDOW - FRAME) // 2  # samples by which a window overhangs its frame, on each side
WAVEFORM_STRIDES = (5, 4, 2, 2, 2)
HEADS = 8

PACKAGED_MODELS = ("pretrained", "distilled")
BASELINES = ("logmel", "mfcc", "standardised_mfcc")
ALL_LAYERS = "all"

Layer = str | None  # one of a model's `layers`; None is the first, its best for phones


class Settings(BaseModel):
    """A field's docstring is its line of help. Its `Annotated` facts hold for a whole section too."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )


class Fact(Enum):
    FIXED = auto()  # cannot change in a resumed run
    TASK = auto()  # decides what the loss means, so runs that differ in it are not ranked together
    TRAINING_ONLY = auto()  # a network's setting that leaves its weights and features as they are
    INHERITED = auto()  # a run that starts from a model takes it from that model's file
    HIDDEN = auto()  # not offered in the help


@dataclass(frozen=True)
class UsedBy:
    """The commands that use a key. Without this fact, all do."""

    commands: tuple[str, ...]


@dataclass(frozen=True)
class InStages:
    """The stages of training that use a key. Without this fact, all do."""

    stages: tuple[str, ...]


def is_checkpoint(path: object) -> bool:
    """One of a run's own, as against CPC_audio's FILE.pt."""
    return bool(re.search(r"(^|[/\\])step-\d+\.pt$", str(path)))


def round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple
