"""The settings of `train` and `finetune`."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from cpc_speech.configs.data import Location, Sources, Text
from cpc_speech.configs.usage import FOR_NETWORKS, FOR_TRAINING
from cpc_speech.configs.values import ClassName, as_list
from cpc_speech.model.networks.settings import CPCSettings, StudentSettings, VoiceSettings
from cpc_speech.model.objectives.settings import (
    ClusterSettings,
    DistilSettings,
    FinetuneSettings,
    LossSettings,
    SpeakerSettings,
)
from cpc_speech.model.settings import Fact, InStages, Settings, UsedBy

DEFAULT_EPOCHS = 20

FIXED = Fact.FIXED
TASK = Fact.TASK
INHERITED = Fact.INHERITED
FOR_TRAIN = UsedBy(("train",))
StageName = Literal["cpc", "student", "distil", "voice"]
StageNames = Annotated[list[StageName], BeforeValidator(as_list), Field(min_length=1)]


class Shares(Settings):
    cpc: Annotated[PositiveFloat, InStages(("cpc",))] = 0.3
    """the weight of the stage cpc when the budget is divided"""
    student: Annotated[PositiveFloat, InStages(("student",))] = 0.7
    """the weight of all the student's rounds together"""
    distil: Annotated[PositiveFloat, InStages(("distil",))] = 1.0
    """the weight of the stage distil"""
    voice: Annotated[PositiveFloat, InStages(("voice",))] = 0.15
    """the weight of the stage voice"""


class OptimSettings(Settings):
    schedule: Literal["linear", "cosine", "constant"] = "constant"
    """the learning rate in each stage: warm-up and a linear or cosine decay, or learning_rate throughout"""
    muon: Annotated[NonNegativeFloat, FIXED] = 0
    """train hidden matrices with Muon, at this multiple of learning_rate; 0 leaves them to AdamW"""
    warmup: NonNegativeInt = 100
    """steps of warm-up; for cosine, at most half the stage"""
    decay_epochs: PositiveFloat | None = None
    """the cosine decay takes at most the last this many epochs (or 1,000 steps); None is the whole stage"""
    weight_decay: NonNegativeFloat = 0
    """decoupled weight decay, on matrices only"""
    clip: PositiveFloat | None = None
    """the largest gradient norm; None turns clipping off"""
    accumulate: PositiveInt = 1
    """batches per process whose gradients are averaged in one step"""
    ema: float | None = Field(None, gt=0, lt=1)
    """decay of the averaged weights that validation and model files then use, such as 0.999"""
    max_skipped: PositiveInt = 30
    """non-finite steps in a row that end the run as FAILED"""
    cuda_graphs: bool = False
    """on a GPU, replay each step as a CUDA graph; off until it has been measured"""


class AugmentSettings(Settings):
    side: Literal["context", "both"] = "context"
    """context augments only what the network hears; both augments its targets too"""
    probability: float = Field(0.8, gt=0, le=1)
    """the chance that each effect is applied to a window"""
    speed: float = Field(0, ge=0, le=0.5)
    """the largest relative change of speed, and so of pitch; it changes the targets too"""
    pitch: float = Field(0, ge=0, le=12)
    """the largest pitch shift, in semitones"""
    noise_snr: float | None = Field(None, ge=-20, le=80)
    """add noise at between this signal-to-noise ratio and 10 dB more"""
    noise_corpus: Location | None = None
    """a folder of noise recordings; None makes coloured noise"""
    reverb: float = Field(0, ge=0, le=3)
    """the longest reverberation time, in seconds"""
    band_reject: float = Field(0, ge=0, le=4000)
    """the widest band of frequencies that is removed, in Hz"""
    time_mask: float = Field(0, ge=0, le=1)
    """the longest stretch of the waveform that is silenced, in seconds"""

    @model_validator(mode="after")
    def _noise_has_a_level(self) -> Self:
        if self.noise_corpus and self.noise_snr is None:
            raise ValueError("noise_corpus needs noise_snr, such as augment.noise_snr=5")
        return self


class ValidationSettings(Settings):
    windows: Annotated[int, FIXED] = Field(128, ge=1, le=100_000)
    """held-out windows that are scored; speakers are told apart on twice as many short crops"""
    speakers: int = Field(40, ge=2)
    """the most speakers that speaker.accuracy tells apart"""
    phone_minutes: Annotated[float, FIXED, FOR_TRAIN] = Field(10, gt=0, le=600)
    """with phones set, the minutes of held-out audio that ABX and the phone probe are run on"""
    figures: bool = True
    """draw t-SNE, the projector's embeddings and the held-out clips"""
    best: Annotated[Text, FIXED] = "loss.valid"
    """the held-out metric that chooses best.safetensors, such as speaker.accuracy or abx.across"""
    best_is: Literal["auto", "min", "max"] = "auto"
    """whether validation.best is better low or high; auto is max for an accuracy and otherwise min"""

    def prefers(self, value: float, best: float | None) -> bool:
        higher = "accuracy" in self.best if self.best_is == "auto" else self.best_is == "max"
        return math.isfinite(value) and (best is None or (value > best if higher else value < best))


class Recorded(Settings):
    corpus: Text | None = None
    """a fingerprint of the audio, labels and teacher that the earlier run had"""
    precision: Text | None = None
    """the precision that it had"""
    threads: PositiveInt | None = None
    """the threads that it had"""
    steps: Text | None = None
    """the steps that each of its stages took"""
    max_minutes: PositiveFloat | None = None
    """the time limit that it had; under another, recorded.clock is not used"""
    clock: Annotated[str, Field(pattern=r"^(\d{1,12}:\d{1,12}\.\d+ ?)+$")] | None = None
    """its readings of the clock, by which a rerun takes the same steps; None goes by the real time"""


class Limits(Settings):
    num_epochs: Annotated[PositiveInt | None, FOR_TRAINING] = None
    """stop after this many epochs in all; 20 if no limit is set"""
    max_steps: Annotated[PositiveInt | None, FOR_TRAINING] = None
    """stop after this many steps in all"""
    max_minutes: Annotated[PositiveFloat | None, FOR_TRAINING] = None
    """stop after this much training time in all"""


class Intervals(Settings):
    log_every: Annotated[PositiveInt | None, FOR_TRAINING] = None
    """steps between logged metrics; None is 20 on a CPU and 200 on a GPU"""
    validate_every: Annotated[PositiveInt | None, FOR_TRAINING] = None
    """steps between validations; None is about ten times a stage, for at most 5% of the time"""
    checkpoint_every: Annotated[PositiveInt | None, FOR_TRAINING] = None
    """steps between checkpoints, besides those at the end of each epoch and stage"""
    checkpoint_minutes: Annotated[PositiveFloat | None, FOR_TRAINING] = 10.0
    """the longest time between checkpoints"""
    keep_checkpoints: Annotated[PositiveInt | None, FOR_TRAINING] = 3
    """how many of the newest checkpoints are kept; None keeps all"""


class TrainingSettings(Limits, Intervals):
    stages: Annotated[StageNames, FOR_TRAINING, FIXED, INHERITED] = ["cpc"]  # noqa: RUF012 (pydantic copies it)
    """what is trained, in order: any of cpc, student, distil and voice"""
    valid_corpus: Annotated[Sources, FOR_TRAINING, TASK] = None
    """the held-out set; None holds out a twentieth of corpus"""
    batch_size: Annotated[PositiveInt | Literal["auto"], FOR_TRAINING, FIXED] = 8
    """windows per batch and process; auto is the most that fit on the GPU, or in finetune 30 s of audio"""
    learning_rate: Annotated[PositiveFloat, FOR_TRAINING] = 2e-4
    """AdamW's peak learning rate"""
    num_workers: Annotated[int | None, FOR_TRAINING] = Field(None, ge=0, le=256)
    """loader processes; None is 0 on a CPU and up to 8 on a GPU"""
    precision: Annotated[Literal["auto", "bf16", "fp16", "fp32"], FOR_NETWORKS] = "auto"
    """of the arithmetic; auto is the fastest that is safe on the device, but fp32 for extract and embed"""
    fp16: Annotated[bool | None, FOR_TRAINING] = None
    """True selects precision=fp16, and False precision=fp32"""
    resume: Annotated[Text | None, FOR_TRAINING] = None
    """the id or folder of a run to continue"""
    start_epoch: Annotated[PositiveInt | None, FOR_TRAINING] = None
    """resume from the end of this epoch, not from the newest checkpoint"""
    job: Annotated[Text | None, FOR_TRAINING] = None
    """a name for the run: the newest unfinished run of that name is continued, if there is one"""
    init_from: Annotated[Text | None, FOR_TRAINING] = None
    """a model in the package, a run or a model file, whose weights a new run starts from"""
    teacher: Annotated[Text | None, FOR_TRAIN, InStages(("distil",)), TASK] = None
    """what the stage distil learns from: anything that checkpoint takes, or a folder of features"""
    objective: Annotated[ClassName | None, FOR_TRAINING, TASK] = None
    """your own subclass of Objective, as FILE.py:Class or module:Class; the run then has one stage"""

    model: Annotated[CPCSettings, FOR_TRAINING, InStages(("cpc", "finetune")), FIXED, INHERITED] = Field(
        default_factory=CPCSettings
    )
    """the CPC network"""
    loss: Annotated[LossSettings, FOR_TRAINING, InStages(("cpc",)), FIXED, TASK, INHERITED] = Field(
        default_factory=LossSettings
    )
    """InfoNCE, the objective of the stage cpc"""
    student: Annotated[
        StudentSettings, FOR_TRAINING, InStages(("student", "distil", "finetune")), FIXED, INHERITED
    ] = Field(default_factory=StudentSettings)
    """the student network"""
    clusters: Annotated[ClusterSettings, FOR_TRAINING, InStages(("student",)), FIXED, TASK, INHERITED] = (
        Field(default_factory=ClusterSettings)
    )
    """masked cluster prediction, the objective of the stage student"""
    distil: Annotated[DistilSettings, FOR_TRAINING, InStages(("distil",)), FIXED, TASK, INHERITED] = Field(
        default_factory=DistilSettings
    )
    """distillation, the objective of the stage distil"""
    voice: Annotated[VoiceSettings, FOR_TRAINING, InStages(("voice",)), FIXED, INHERITED] = Field(
        default_factory=VoiceSettings
    )
    """the voice network"""
    speaker: Annotated[SpeakerSettings, FOR_TRAINING, InStages(("voice",)), FIXED, TASK, INHERITED] = Field(
        default_factory=SpeakerSettings
    )
    """InfoNCE on two crops of an utterance, the objective of the stage voice"""
    finetune: Annotated[
        FinetuneSettings, UsedBy(("finetune",)), InStages(("finetune", "head")), FIXED, TASK
    ] = Field(default_factory=FinetuneSettings)
    """the head that finetune adds, and how it is trained"""
    shares: Annotated[Shares, FOR_TRAINING, FIXED, INHERITED] = Field(default_factory=Shares)
    """how the budget is divided among the stages"""
    optim: Annotated[OptimSettings, FOR_TRAINING] = Field(default_factory=OptimSettings)
    """optimisation"""
    augment: Annotated[AugmentSettings, FOR_TRAINING] = Field(default_factory=AugmentSettings)
    """augmentation of the waveform; 0 or None turns an effect off"""
    validation: Annotated[ValidationSettings, FOR_TRAINING] = Field(default_factory=ValidationSettings)
    """validation during training"""
    custom: Annotated[dict[str, Any], FOR_TRAINING] = Field(default_factory=dict)
    """custom.KEY=VALUE sets what your own objective or network declares"""
    recorded: Annotated[Recorded, FOR_TRAINING] = Field(default_factory=Recorded)
    """what a run adds to its config.json, so that a rerun is exact"""
