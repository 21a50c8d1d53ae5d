"""A run is a list of stages. Each trains one part of the model, building on the parts so far."""

import logging
from dataclasses import replace
from typing import Any

from torch import Tensor

from cpc_speech.configs.schema import Config
from cpc_speech.configs.training import OptimSettings
from cpc_speech.data.batches.loader import Annotator, WindowReader
from cpc_speech.data.batches.plan import WindowShape
from cpc_speech.data.batches.sample import Sample, draw_batches, sample_windows
from cpc_speech.data.table import Table
from cpc_speech.model.bundle import Model
from cpc_speech.model.custom import custom_of
from cpc_speech.model.errors import InputError
from cpc_speech.model.networks.base import Network
from cpc_speech.model.objectives.base import Objective
from cpc_speech.model.objectives.clusters import ClusterPrediction
from cpc_speech.model.objectives.distillation import Distillation
from cpc_speech.model.objectives.infonce import Contrastive
from cpc_speech.model.objectives.speaker import SpeakerContrast, crop_samples
from cpc_speech.model.settings import SAMPLE_RATE, Fact, round_up
from cpc_speech.model.storage import ModelFile
from cpc_speech.training.configuration import SECTION_OF_PART
from cpc_speech.training.teacher_cache import TeacherCache
from cpc_speech.training.teachers import CachedTeacher, PartTeacher

log = logging.getLogger("cpc")

CALIBRATION_WINDOWS = 128
CLUSTER_WINDOW = 2 * SAMPLE_RATE
WINDOWS_PER_CLUSTER = 2
CROPS_PER_VOICE_WINDOW = 3  # room to move the two crops apart
SUPERVECTOR_WINDOW = 6 * SAMPLE_RATE
SUPERVECTOR_WINDOWS = (128, 12_000)
BATCHES_PER_SUPERVECTOR_WINDOW = 1.25  # of the run so far, so that fitting takes a small share of any budget

PART_OF_STAGE = {"cpc": "cpc", "student": "student", "distil": "student", "voice": "voice"}


class Stage:
    """The trainer gives each stage an optimiser, a schedule, averaged weights and a best model of its own."""

    part: str  # of the model, which it trains
    gives_main_scores = True  # false if its loss says nothing about the default layer
    tests_speakers = True
    competes_with_earlier = False  # true if its scores compare with those of the stage before
    splits_batches = True  # its loss is the same if a batch is computed in parts

    def __init__(self, kind: str, config: Config, classes: dict[str, type[Network]]) -> None:
        self.kind = kind
        self.name = kind
        self.config = config
        self.classes = classes
        self.share: float = getattr(config.shares, kind, 1)  # its weight when the budget is divided
        self.batch_size = config.batch_size
        self.learning_rate = config.learning_rate
        self.optim = config.optim

    @property
    def shape(self) -> WindowShape:
        raise NotImplementedError

    def objective(self, model: Model) -> Objective:
        """From the parts so far, and from nothing else: a resumed run builds it again."""
        raise NotImplementedError

    def prepare(
        self, objective: Any, start: ModelFile | None, reader: WindowReader, batches_so_far: int
    ) -> None:
        """Before the first step: whatever the objective takes from the training audio."""

    def annotators(self, table: Table) -> dict[str, Annotator]:
        """What the loader gives with each window, by its column of `Inputs`."""
        return {}

    def fingerprints(self, table: Table) -> dict[str, str]:
        """Of what it trains on besides the audio, which a resumed run must find unchanged."""
        return {}

    def batch_size_for(self, samples: int) -> int | None:
        """Of windows that long. None asks for the most that fit on the GPU."""
        return None if self.batch_size == "auto" else self.batch_size

    def windows_together(self, batch_size: int) -> int:
        """How many windows in a row share a speaker."""
        return 1

    def held_out(self, reader: WindowReader) -> Sample:
        return sample_windows([reader], self.shape, self.config.validation.windows)

    def whitening_sample(self, objective: Objective, reader: WindowReader) -> list[Tensor]:
        """Batches of training audio, if the network's output has a whitening that follows its weights."""
        return []

    def trained(self, model: Model, objective: Any) -> Model:
        """The parts so far, with the one that the objective has trained."""
        return model.with_part(objective.model)

    def weights_to_keep(self, objective: Objective) -> dict[str, Tensor]:
        """The objective's own, if a run that starts from this model can use them."""
        return {}

    def network(self, model: Model) -> Any:
        """The part to train: a copy of the model's, or a new one."""
        kind = self.classes[self.part]
        section = SECTION_OF_PART[self.part]
        settings = getattr(self.config, section)
        earlier = model.networks.get(self.part)
        if not earlier:
            return kind(settings)
        if type(earlier).__name__ != kind.__name__:
            raise InputError(f"{self.config.start} holds a {type(earlier).__name__}, not a {kind.__name__}")
        for key, field in type(settings).model_fields.items():
            theirs = getattr(earlier.settings, key)
            ours = getattr(settings, key)
            if theirs != ours and Fact.TRAINING_ONLY not in field.metadata:
                raise InputError(f"{self.config.start} has {section}.{key}={theirs}, but this run has {ours}")
        for key, theirs in custom_of(earlier).items():
            if theirs != (ours := custom_of(kind)[key]):
                raise InputError(f"{self.config.start} has custom.{key}={theirs}, but this run has {ours}")
        network = earlier.rebuilt(settings)
        network.load_state_dict(earlier.state_dict())
        return network


def calibrate(network: Network, start: ModelFile | None, reader: WindowReader, shape: WindowShape) -> None:
    """A new network takes the statistics of its input from the training audio."""
    if not start or network.part not in start.model.networks:
        clips = sample_windows([reader], shape, CALIBRATION_WINDOWS).clips
        network.calibrate([clip.to(network.device) for clip in clips])


class ContrastiveStage(Stage):
    part = "cpc"

    def __init__(self, kind: str, config: Config, classes: dict[str, type[Network]]) -> None:
        super().__init__(kind, config, classes)
        self.splits_batches = config.loss.negatives_from == "window" and not config.model.slow_dim

    @property
    def shape(self) -> WindowShape:
        model, loss = self.config.model, self.config.loss
        shortest = (loss.skipped(model) + 2) * model.hop
        return WindowShape(self.config.data.window, model.hop, shortest, horizon=(loss.steps - 1) * model.hop)

    def objective(self, model: Model) -> Objective:
        return Contrastive(self.network(model), self.config.loss)

    def prepare(
        self, objective: Any, start: ModelFile | None, reader: WindowReader, batches_so_far: int
    ) -> None:
        calibrate(objective.model, start, reader, self.shape)
        if start and all(start.recipe.get(f"loss.{key}", value) == value for key, value in self.config.loss):
            # The task is the same, so its predictors serve too.
            wanted = {name: x.shape for name, x in self.weights_to_keep(objective).items()}
            fitting = {name: x for name, x in start.objective_weights.items() if wanted.get(name) == x.shape}
            objective.load_state_dict(fitting, strict=False)

    def windows_together(self, batch_size: int) -> int:
        if self.config.loss.negatives_from != "speaker":
            return 1
        # A slow branch needs other speakers beside them.
        return max(1, batch_size // 4) if self.config.model.slow_dim else batch_size

    def held_out(self, reader: WindowReader) -> Sample:
        by_speaker = self.config.loss.negatives_from == "speaker"
        return sample_windows([reader], self.shape, self.config.validation.windows, by_speaker)

    def weights_to_keep(self, objective: Objective) -> dict[str, Tensor]:
        of_network = {f"model.{name}" for name in objective.model.state_dict()}
        return {name: x for name, x in objective.state_dict().items() if name not in of_network}


class OwnStage(ContrastiveStage):
    """A user's objective, which is given the section `loss` as its settings."""

    def __init__(self, config: Config, classes: dict[str, type[Network]], make: type[Objective]) -> None:
        super().__init__(config.stage_of_own_objective, config, classes)
        self.part = PART_OF_STAGE[self.kind]
        self.splits_batches = False
        self.make = make

    def objective(self, model: Model) -> Objective:
        network = self.network(model)
        network.drop_heads()
        return self.make(network, self.config.loss)


class StudentStage(Stage):
    """It trains the layer `phones`."""

    part = "student"

    def whitening_sample(self, objective: Objective, reader: WindowReader) -> list[Tensor]:
        if not objective.model.whitening:
            return []
        return [batch.audio for batch in draw_batches(reader, self.shape, CALIBRATION_WINDOWS)]


class ClusterStage(StudentStage):
    """One round of the student. Its teacher is the part that was trained last: CPC, or the student itself."""

    def __init__(self, config: Config, classes: dict[str, type[Network]], number: int) -> None:
        super().__init__("student", config, classes)
        self.name = f"student {number}"
        self.share /= config.clusters.rounds

    @property
    def shape(self) -> WindowShape:
        hop = self.config.student.hop
        return WindowShape(self.config.data.window, hop, shortest=hop, horizon=0)

    def objective(self, model: Model) -> Objective:
        return ClusterPrediction(self.network(model), self.config.clusters, PartTeacher(model.main))

    def prepare(
        self, objective: Any, start: ModelFile | None, reader: WindowReader, batches_so_far: int
    ) -> None:
        shape = replace(self.shape, samples=round_up(CLUSTER_WINDOW, self.shape.hop))
        batches = draw_batches(reader, shape, WINDOWS_PER_CLUSTER * self.config.clusters.count)
        objective.fit_clusters(batch.to(objective.model.device) for batch in batches)


class DistilStage(StudentStage):
    def __init__(self, config: Config, classes: dict[str, type[Network]], cache: TeacherCache) -> None:
        super().__init__("distil", config, classes)
        self.cache = cache

    @property
    def shape(self) -> WindowShape:
        hop = self.config.student.hop
        return WindowShape(self.config.data.window, hop, shortest=hop, horizon=0, align=hop)

    def objective(self, model: Model) -> Objective:
        return Distillation(
            self.network(model), self.config.distil, CachedTeacher(self.cache.dim, self.cache.hop)
        )

    def prepare(
        self, objective: Any, start: ModelFile | None, reader: WindowReader, batches_so_far: int
    ) -> None:
        drawn = draw_batches(reader, self.shape, CALIBRATION_WINDOWS)
        batches = [batch.to(objective.model.device) for batch in drawn]
        objective.measure_deviations(batches)
        if not start or self.part not in start.model.networks:
            return
        # Another teacher or corpus has other axes, which the student's head does not know.
        earlier = start.objective_weights.get("deviations")
        if earlier is None or not earlier.equal(objective.deviations.cpu()):
            objective.fit_head(batches)

    def weights_to_keep(self, objective: Any) -> dict[str, Tensor]:
        return {"deviations": objective.deviations}

    def annotators(self, table: Table) -> dict[str, Annotator]:
        return {"labels": self.cache.frames_of(table)}

    def fingerprints(self, table: Table) -> dict[str, str]:
        return {"teacher": self.cache.folder.name}


class VoiceStage(Stage):
    part = "voice"
    gives_main_scores = False
    OPTIM = OptimSettings(schedule="linear", warmup=20, muon=5, weight_decay=0.05, clip=5)

    def __init__(self, config: Config, classes: dict[str, type[Network]]) -> None:
        super().__init__("voice", config, classes)
        self.batch_size = config.speaker.batch_size
        self.learning_rate = config.speaker.learning_rate
        self.optim = config.optim.model_copy(update=self.OPTIM.model_dump(exclude_unset=True))

    @property
    def shape(self) -> WindowShape:
        hop = self.classes["voice"].hop
        samples = CROPS_PER_VOICE_WINDOW * crop_samples(self.config.speaker)
        return WindowShape(samples, hop, shortest=hop, horizon=0, buckets=1)

    def objective(self, model: Model) -> Objective:
        earlier = model.networks.get("voice")
        can_go_on = earlier and earlier.settings == self.config.voice
        return SpeakerContrast(self.network(model if can_go_on else Model()), self.config.speaker)

    def prepare(
        self, objective: Any, start: ModelFile | None, reader: WindowReader, batches_so_far: int
    ) -> None:
        least, most = SUPERVECTOR_WINDOWS
        # With no run so far to go by, the voice is all that this run trains.
        count = round(batches_so_far / BATCHES_PER_SUPERVECTOR_WINDOW) if batches_so_far else most
        shape = WindowShape(SUPERVECTOR_WINDOW, self.shape.hop, shortest=0, horizon=0)
        batches = draw_batches(reader, shape, min(max(count, least), most))
        objective.model.fit_supervector(batch.audio.to(objective.model.device) for batch in batches)


def pretraining_stages(
    config: Config, classes: dict[str, type[Network]], cache: TeacherCache | None
) -> list[Stage]:
    """Those that `stages` names, with one for each of the student's rounds."""
    stages: list[Stage] = []
    for kind in config.stages:
        if kind == "cpc":
            stages.append(ContrastiveStage(kind, config, classes))
        elif kind == "student":
            stages += [ClusterStage(config, classes, number + 1) for number in range(config.clusters.rounds)]
        elif kind == "distil":
            assert cache
            stages.append(DistilStage(config, classes, cache))
        else:
            stages.append(VoiceStage(config, classes))
    return stages
