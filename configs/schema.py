"""Every setting, with its type, range, neutral default and help. Imports no torch."""

import math
import os
from typing import Annotated, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from cpc_speech.configs.data import DataSettings, Location, Sources, Text
from cpc_speech.model.settings import SAMPLE_RATE, FinetuneSettings, LossSettings, ModelSettings, Settings

DEFAULT_EPOCHS = 20
MAX_STEP_HOURS = 4

ClassName = Annotated[
    str,
    Field(pattern=r".:\w+$"),
    AfterValidator(lambda name: os.path.abspath(os.path.expanduser(name)) if ".py:" in name else name),
]
Texts = Text | Annotated[list[Text], Field(min_length=1)] | None
Part = TypeVar("Part", bound=Settings)


def as_list(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []


class OptimSettings(Settings):
    schedule: Literal["linear", "cosine", "constant"] = "constant"
    """warm-up and a linear decay in each phase; warm-up and one cosine decay; or learning_rate throughout"""
    muon: NonNegativeFloat = 0
    """train hidden matrices with Muon, at this multiple of learning_rate; 0 leaves them to AdamW"""
    warmup: NonNegativeInt = 100
    """steps of warm-up; for cosine, at most half the run"""
    decay_epochs: PositiveFloat | None = None
    """the cosine decay takes at most the last this many epochs (or 1,000 steps); None is the whole run"""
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
    """whether the targets come from the augmented audio too"""
    probability: float = Field(0.8, gt=0, le=1)
    """the chance that each effect is applied to a window"""
    speed: float = Field(0, ge=0, le=0.5)
    """the largest relative change of speed, and so of pitch; always on both sides"""
    pitch: float = Field(0, ge=0, le=12)
    """the largest pitch shift, in semitones"""
    noise_snr: float | None = Field(None, ge=-20, le=80)
    """add noise at between this signal-to-noise ratio and 10 dB more"""
    noise_corpus: Location | None = None
    """a folder of noise recordings; None makes coloured noise"""
    reverb: float = Field(0, ge=0, le=3)
    """the longest reverberation time, in seconds"""
    band_reject: float = Field(0, ge=0, le=4000)
    """the widest band removed, in Hz"""
    time_mask: float = Field(0, ge=0, le=1)
    """the longest stretch silenced, in seconds"""

    @model_validator(mode="after")
    def _noise_has_a_level(self) -> Self:
        if self.noise_corpus and self.noise_snr is None:
            raise ValueError("noise_corpus needs noise_snr, such as augment.noise_snr=5")
        return self


class ValidationSettings(Settings):
    windows: int = Field(128, ge=1, le=100_000)
    """held-out windows that are scored; speakers are told apart on twice as many short crops"""
    speakers: int = Field(40, ge=2)
    """the most speakers that the classifier tells apart"""
    figures: bool = True
    """draw t-SNE, the projector's embeddings and the held-out clips"""
    best: Text = "loss.valid"
    """the held-out metric that chooses best.safetensors, such as speaker.accuracy"""
    best_is: Literal["auto", "min", "max"] = "auto"
    """its direction; auto is max for an accuracy and otherwise min"""

    def prefers(self, value: float, best: float | None) -> bool:
        higher = "accuracy" in self.best if self.best_is == "auto" else self.best_is == "max"
        return math.isfinite(value) and (best is None or (value > best if higher else value < best))


class ProbeSettings(Settings):
    train_split: Location | None = None
    """ids to fit on, one per line; None is all that test_split does not list"""
    test_split: Location | None = None
    """ids to score; None holds out a fifth"""
    trials: Location | None = None
    """verification trials, one per line: 1 or 0 (or target/nontarget) and two ids or paths"""
    max_frames: int = Field(90_000, ge=100)
    """frames are sampled so that no more than this are held"""
    baselines: bool = True
    """also score log-mel, MFCC, standardised MFCC and the same network untrained"""
    shuffle_labels: bool = False
    """a control: every score should fall to chance"""
    decoder_steps: NonNegativeInt = 0
    """steps to train a decoder from features to log-mel; 0 leaves it out"""


class AbxSettings(Settings):
    items: Location | None = None
    """a ZeroSpeech .item file; None makes triphone items from phones"""
    max_group: int | None = Field(10, ge=2)
    """the most items per phone, context and speaker; None keeps all"""
    max_x_speakers: PositiveInt | None = 5
    """the most other speakers that give X in an across-speaker cell; None keeps all"""
    baselines: bool = False
    """also score log-mel, MFCC, standardised MFCC and the same network untrained"""


class UnitsSettings(Settings):
    clusters: int = Field(50, ge=2, le=65536)
    """the number of units"""
    standardise: bool = False
    """standardise each utterance's features first"""
    max_frames: PositiveInt = 100_000
    """frames are sampled so that k-means sees no more than this"""
    codebook: Location | None = None
    """apply these centroids, an earlier centroids.npy, in place of fitting new ones"""
    merge: bool = False
    """merge repeated units, and write their durations in frames after a second tab"""


class DownloadSettings(Settings):
    subset: Text | None = None
    """the LibriSpeech subset, such as dev-clean or train-clean-100"""
    url: Text = "https://www.openslr.org/resources/12"
    """the folder that serves the archives"""
    sha256: Text | None = None
    """the archive's checksum; None is that of the published one"""


class RunsSettings(Settings):
    sort: Text = "id"
    """the column to sort by; a leading - reverses it"""
    filter: Texts = None
    """conditions that a run must meet, as in [status=COMPLETED, model.width=256]"""
    format: Literal["table", "json", "csv"] = "table"
    """how to print the runs"""


class CommonSettings(Settings):
    corpus: Sources = None
    """a folder or manifest, or a list of them; None is the synthetic demo corpus"""
    audio_root: Location | None = None
    """the folder that a manifest's ids or relative paths lie under"""
    log_dir: Location = Field("logs", validate_default=True)
    """the folder of runs"""
    seed: int | None = Field(None, ge=0, lt=2**32)
    """the source of all randomness; None draws one for training, and is 0 elsewhere"""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """auto is a CUDA GPU if there is one; mps has never been run"""
    comet: bool = False
    """mirror the run to Comet, which its own COMET_* variables configure"""
    network: ClassName | None = None
    """your own subclass of CPC, as FILE.py:Class or module:Class"""
    data: DataSettings = Field(default_factory=DataSettings)
    """reading audio"""

    def part(self, kind: type[Part]) -> Part:
        """The top-level settings of one concern, for code that should see no others."""
        return kind(**{name: getattr(self, name) for name in kind.model_fields})


class Limits(Settings):
    num_epochs: PositiveInt | None = None
    """stop after this many epochs in all; 20 if no limit is set"""
    max_steps: PositiveInt | None = None
    """stop after this many steps in all"""
    max_minutes: PositiveFloat | None = None
    """stop after this much training time in all"""


class Intervals(Settings):
    log_every: PositiveInt | None = None
    """steps between logged metrics; None is 20 on a CPU and 200 on a GPU"""
    validate_every: PositiveInt | None = None
    """steps between validations; None is 2,000 on a CPU and 5,000 on a GPU"""
    checkpoint_every: PositiveInt | None = None
    """steps between checkpoints, besides those at each epoch's end"""
    checkpoint_minutes: PositiveFloat | None = 10.0
    """the longest time between checkpoints"""
    keep_checkpoints: PositiveInt | None = 3
    """how many of the newest checkpoints are kept; None keeps all"""

    def filled_in(self, on_gpu: bool) -> Self:
        log_every, validate_every = (200, 5000) if on_gpu else (20, 2000)
        chosen = {
            "log_every": self.log_every or log_every,
            "validate_every": self.validate_every or validate_every,
        }
        return self.model_copy(update=chosen)


class TrainingSettings(Limits, Intervals):
    valid_corpus: Sources = None
    """the held-out set; None holds out a twentieth of corpus"""
    batch_size: PositiveInt | Literal["auto"] = 8
    """windows per batch and process; auto is the most that fit on the GPU"""
    learning_rate: PositiveFloat = 2e-4
    """AdamW's peak learning rate"""
    num_workers: int | None = Field(None, ge=0, le=256)
    """loader processes; None is 0 on a CPU and up to 8 on a GPU"""
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """auto is the fastest that is safe on the device"""
    fp16: bool | None = None
    """True selects precision=fp16, and False precision=fp32"""
    resume: Text | None = None
    """the id or folder of a run to continue"""
    start_epoch: PositiveInt | None = None
    """resume from the end of this epoch, not from the newest checkpoint"""
    job: Text | None = None
    """a name: continues the newest unfinished run of that name, if there is one"""
    init_from: Text | None = None
    """pretrained, or a run id, run folder or model file, whose weights a new run starts from"""
    objective: ClassName | None = None
    """your own subclass of Objective, as FILE.py:Class or module:Class"""
    model: ModelSettings = Field(default_factory=ModelSettings)
    """the network"""
    loss: LossSettings = Field(default_factory=LossSettings)
    """the contrastive task"""
    optim: OptimSettings = Field(default_factory=OptimSettings)
    """optimisation"""
    augment: AugmentSettings = Field(default_factory=AugmentSettings)
    """augmentation; 0 or None turns an effect off"""
    validation: ValidationSettings = Field(default_factory=ValidationSettings)
    """validation during training"""


class UsageSettings(Settings):
    checkpoint: Texts = None
    """pretrained, a run id or folder, a model file, CPC_audio's FILE.pt, hf:NAME, mfcc, logmel; or a list"""
    layer: Texts = None
    """an output's name, a Hugging Face layer's number, or a list; None is the best for phones"""
    features: Sources = None
    """in place of checkpoint, or beside it: a folder with one .npy or .pt per utterance id"""
    frame_rate: float = Field(100, ge=1, le=1000)
    """frames a second in that folder"""
    dtype: Literal["float32", "float16"] = "float32"
    """of the files that extract and embed write"""
    label: Text | None = None
    """a column of the corpus, to probe or to fine-tune on; text is the transcript"""
    phones: Location | None = None
    """phone alignments: a CTM file, a folder of TextGrids, or one integer per 10 ms"""
    out: Location | None = None
    """the folder for results; for export, the file"""
    probe: ProbeSettings = Field(default_factory=ProbeSettings)
    """the probe command"""
    abx: AbxSettings = Field(default_factory=AbxSettings)
    """the abx command"""


class Config(UsageSettings, TrainingSettings, CommonSettings):
    finetune: FinetuneSettings = Field(default_factory=FinetuneSettings)
    """the finetune command"""
    units: UnitsSettings = Field(default_factory=UnitsSettings)
    """the units command"""
    download: DownloadSettings = Field(default_factory=DownloadSettings)
    """the download command"""
    runs: RunsSettings = Field(default_factory=RunsSettings)
    """the runs command"""
    port: int = Field(6006, ge=0, le=65535)
    """the dashboard's port on 127.0.0.1; 0 picks a free one"""

    @property
    def start(self) -> str | None:
        """The model whose weights training starts from."""
        return self.init_from or (
            self.checkpoint if self.label and isinstance(self.checkpoint, str) else None
        )

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.label and (self.optim.cuda_graphs or self.batch_size == "auto"):
            raise ValueError("fine-tuning takes neither optim.cuda_graphs nor batch_size=auto")
        hop = self.model.hop
        needed = (self.loss.skipped(self.model) + self.loss.steps + 1) * hop
        if self.data.window % hop or self.data.window < needed:
            raise ValueError(
                f"data.window={self.data.window} must be a multiple of {hop} (160 x model.stride), "
                f"and at least {needed} to hold loss.offset and loss.steps"
            )
        samples = (
            self.data.window * self.optim.accumulate * (1 if self.batch_size == "auto" else self.batch_size)
        )
        if samples > MAX_STEP_HOURS * 3600 * SAMPLE_RATE:
            raise ValueError(
                f"batch_size x optim.accumulate x data.window is over {MAX_STEP_HOURS} hours of audio"
            )
        if self.start_epoch and not self.resume:
            raise ValueError("start_epoch needs resume=<run id or folder>")
        if self.probe.train_split and not self.probe.test_split:
            raise ValueError("probe.train_split needs probe.test_split")
        return self
