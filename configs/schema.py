"""Every setting, with its type, range, neutral default, help and facts. Imports no torch."""

import os
from typing import Annotated, Literal, Self, TypeVar

from pydantic import Field, model_validator

from cpc_speech.configs.commands import (
    AbxSettings,
    DownloadSettings,
    ProbeSettings,
    RunsSettings,
    UnitsSettings,
)
from cpc_speech.configs.data import DataSettings, Location, Sources, Text
from cpc_speech.configs.training import TrainingSettings
from cpc_speech.configs.usage import FEATURE_COMMANDS, FOR_CORPORA, TRAINING_COMMANDS, TRANSCRIBING_COMMANDS
from cpc_speech.configs.values import ClassNames, Texts
from cpc_speech.model.settings import BASELINES, SAMPLE_RATE, Fact, InStages, Settings, UsedBy, is_checkpoint

MAX_STEP_HOURS = 4

Part = TypeVar("Part", bound=Settings)
MODEL_COMMANDS = (*FEATURE_COMMANDS, *TRANSCRIBING_COMMANDS, "export")
IN_DISTIL = InStages(("distil",))


class CommonSettings(Settings):
    corpus: Annotated[Sources, FOR_CORPORA, Fact.TASK] = None
    """a folder or manifest, or a list of them; None is the synthetic demo corpus"""
    audio_root: Annotated[Location | None, FOR_CORPORA] = None
    """the folder that a manifest's ids or relative paths lie under"""
    log_dir: Location = Field("logs", validate_default=True)
    """the folder of runs"""
    seed: Annotated[int | None, Fact.FIXED] = Field(None, ge=0, lt=2**32)
    """the source of all randomness; None draws one for training, and is 0 elsewhere"""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """where networks run; auto is a CUDA GPU if there is one, and mps has never been run"""
    comet: Annotated[bool, UsedBy((*TRAINING_COMMANDS, "probe", "abx"))] = False
    """mirror the run to Comet, which its own COMET_* variables configure"""
    network: Annotated[ClassNames, UsedBy((*TRAINING_COMMANDS, *MODEL_COMMANDS))] = None
    """your own subclass of CPC, Student or Voice, as FILE.py:Class or module:Class; or a list of them"""
    data: Annotated[DataSettings, FOR_CORPORA] = Field(default_factory=DataSettings)
    """reading corpora"""


class UsageSettings(Settings):
    checkpoint: Annotated[Texts, UsedBy(("finetune", *MODEL_COMMANDS))] = None
    """a model in the package, a run, a model file, a checkpoint, hf:NAME, mfcc, logmel; or a list"""
    layer: Annotated[
        Texts,
        UsedBy((*FEATURE_COMMANDS, *TRAINING_COMMANDS, "export")),
        InStages(("distil", "head")),
        Fact.TASK,
    ] = None
    """a layer's name, a Hugging Face layer's number, a list, or all; None is a model's best for phones"""
    features: Annotated[Sources, UsedBy(FEATURE_COMMANDS)] = None
    """in place of checkpoint, or beside it: a folder with one .npy or .pt per utterance id"""
    frame_rate: Annotated[float, UsedBy((*FEATURE_COMMANDS, "train")), IN_DISTIL] = Field(100, ge=1, le=1000)
    """frames a second in a folder of features"""
    dtype: Annotated[Literal["float32", "float16"], UsedBy(("extract", "embed"))] = "float32"
    """the number type of the files that extract and embed write"""
    label: Annotated[Text | None, UsedBy(("finetune", "probe")), Fact.FIXED, Fact.TASK] = None
    """a column of the corpus, to probe or to fine-tune on; text is the transcript"""
    phones: Annotated[Location | None, UsedBy(("train", "probe", "abx", "units"))] = None
    """phone alignments: a CTM file, TextGrids, or one integer per 10 ms; train logs ABX with them"""
    out: Annotated[Location | None, UsedBy((*MODEL_COMMANDS, "download", "inspect", "runs"))] = None
    """the folder for results; for export and runs.plot, the file"""
    textgrids: Annotated[bool, UsedBy(TRANSCRIBING_COMMANDS)] = False
    """make predict and align also write a Praat TextGrid for each recording"""
    port: Annotated[int, UsedBy(("dashboard",))] = Field(6006, ge=0, le=65535)
    """the dashboard's port on 127.0.0.1; 0 picks a free one"""
    probe: Annotated[ProbeSettings, UsedBy(("probe",))] = Field(default_factory=ProbeSettings)
    """the probe command"""
    abx: Annotated[AbxSettings, UsedBy(("abx",))] = Field(default_factory=AbxSettings)
    """the abx command"""
    units: Annotated[UnitsSettings, UsedBy(("units",))] = Field(default_factory=UnitsSettings)
    """the units command"""
    download: Annotated[DownloadSettings, UsedBy(("download",))] = Field(default_factory=DownloadSettings)
    """the download command"""
    runs: Annotated[RunsSettings, UsedBy(("runs",))] = Field(default_factory=RunsSettings)
    """the runs command"""


class Config(UsageSettings, TrainingSettings, CommonSettings):
    def part(self, kind: type[Part]) -> Part:
        """The top-level settings of one concern, for code that should see no others."""
        return kind(**{name: getattr(self, name) for name in kind.model_fields})

    @property
    def frozen_source(self) -> str | None:
        """The `checkpoint` of `finetune`, if it is not one of our models and so can only stay frozen."""
        name = self.checkpoint
        if not (self.label and isinstance(name, str)):
            return None
        if name.lower().endswith(".pt") and not is_checkpoint(name):
            return os.path.abspath(os.path.expanduser(name))
        return name if name in BASELINES or name.startswith("hf:") else None

    @property
    def start(self) -> str | None:
        """The model whose weights training starts from."""
        if self.label and isinstance(self.checkpoint, str) and not self.frozen_source:
            return self.checkpoint
        return self.init_from

    @property
    def stage_of_own_objective(self) -> str:
        """A user's objective trains the CPC network, unless `stages` names one other."""
        return self.stages[0] if len(self.stages) == 1 else "cpc"

    @property
    def stages_in_use(self) -> list[str]:
        if self.label:
            return ["head" if self.frozen_source else "finetune"]
        return [self.stage_of_own_objective] if self.objective else list(self.stages)

    @model_validator(mode="after")
    def _window_fits_the_networks(self) -> Self:
        window = self.data.window
        hop = self.model.hop
        needed = (self.loss.skipped(self.model) + self.loss.steps + 1) * hop
        if "cpc" in self.stages_in_use and (window % hop or window < needed):
            raise ValueError(
                f"data.window={window} must be a multiple of {hop} (160 x model.stride), "
                f"and at least {needed} to hold loss.offset and loss.steps"
            )
        if {"student", "distil"} & set(self.stages_in_use) and window % self.student.hop:
            raise ValueError(
                f"data.window={window} must be a multiple of {self.student.hop} (160 x student.stride)"
            )
        windows = self.optim.accumulate * (1 if self.batch_size == "auto" else self.batch_size)
        if windows * window > MAX_STEP_HOURS * 3600 * SAMPLE_RATE:
            raise ValueError(
                f"batch_size x optim.accumulate x data.window is over {MAX_STEP_HOURS} hours of audio"
            )
        return self

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if len(set(self.stages)) < len(self.stages):
            raise ValueError("stages names a stage twice")
        if "voice" in self.stages_in_use and not self.voice.embedding_dim:
            raise ValueError("the stage voice trains the speaker encoder, so voice.embedding_dim cannot be 0")
        if self.label and self.optim.cuda_graphs:
            raise ValueError("fine-tuning does not take optim.cuda_graphs")
        if self.start_epoch and not self.resume:
            raise ValueError("start_epoch needs resume=<run id or folder>")
        if self.probe.train_split and not self.probe.test_split:
            raise ValueError("probe.train_split needs probe.test_split")
        return self
