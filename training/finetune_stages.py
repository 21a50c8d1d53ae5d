"""The stages of `finetune`: a head on one of our networks, or on a frozen source of features."""

import hashlib
import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpc_speech.configs.schema import Config
from cpc_speech.configs.values import as_list
from cpc_speech.data.batches.loader import Annotator, WindowReader
from cpc_speech.data.batches.plan import WindowShape
from cpc_speech.data.batches.sample import Sample, sample_windows
from cpc_speech.data.table import Table, hash_texts
from cpc_speech.model.bundle import Model
from cpc_speech.model.networks.base import Network
from cpc_speech.model.networks.frozen import FrozenSource
from cpc_speech.model.networks.settings import FrozenSourceSettings
from cpc_speech.model.objectives.base import Objective
from cpc_speech.model.objectives.supervised import Supervised
from cpc_speech.model.settings import SAMPLE_RATE, round_up
from cpc_speech.model.storage import ModelFile
from cpc_speech.model.vocabulary import Vocabulary
from cpc_speech.training.stages import Stage, calibrate
from cpc_speech.training.teacher_cache import TeacherCache

log = logging.getLogger("cpc")

AUTO_BATCH_SAMPLES = 30 * SAMPLE_RATE


@dataclass(frozen=True)
class Transcriber:
    """Gives a window, which is a whole utterance, the numbers of its symbols."""

    texts: np.ndarray
    vocabulary: Vocabulary

    def __call__(self, row: int, offset: int, samples: int) -> Tensor:
        return torch.tensor(self.vocabulary.encode(self.texts[row]))


class FinetuneStage(Stage):
    tests_speakers = False
    competes_with_earlier = True

    def __init__(
        self,
        config: Config,
        classes: dict[str, type[Network]],
        part: str,
        shape: WindowShape,
        vocabulary: Vocabulary,
    ) -> None:
        super().__init__("finetune", config, classes)
        self.part = part
        self.utterance_shape = shape
        self.vocabulary = vocabulary
        self.share = 1 - config.finetune.head_share

    @property
    def shape(self) -> WindowShape:
        return self.utterance_shape

    def batch_size_for(self, samples: int) -> int:
        pairs = max(1, round(AUTO_BATCH_SAMPLES / samples / 2))  # even, so that two cores get equal parts
        return super().batch_size_for(samples) or 2 * pairs

    def objective(self, model: Model) -> Objective:
        network = self.network(model)
        settings = self.config.finetune
        if not settings.frozen:
            network.drop_heads()
        if not self.config.start:
            settings = settings.model_copy(update={"model_rate": 1})
        return Supervised(network, settings, self.vocabulary)

    def prepare(
        self, objective: Any, start: ModelFile | None, reader: WindowReader, batches_so_far: int
    ) -> None:
        if not batches_so_far:
            log.info("Fine-tuning %s.", self.config.start or "from scratch, since no checkpoint is set")
        window = round_up(self.config.data.window, self.shape.hop)
        calibrate(objective.model, start, reader.annotated_by({}), WindowShape(window, self.shape.hop, 0, 0))
        earlier = start.model.head if start else None
        if not earlier:
            return
        settings = self.config.finetune
        if (earlier.settings.layers, earlier.settings.width) == (settings.layers, settings.width):
            objective.head.start_from(earlier)
        else:
            log.warning(
                "Its head is of another size than finetune.layers and width give: a new one is trained."
            )

    def annotators(self, table: Table) -> dict[str, Annotator]:
        return {"labels": Transcriber(table.labels(self.vocabulary.label), self.vocabulary)}

    def fingerprints(self, table: Table) -> dict[str, str]:
        texts = [*table.labels(self.vocabulary.label), *self.vocabulary.symbols]
        return {"label": hashlib.sha256(hash_texts(texts).tobytes()).hexdigest()}

    def held_out(self, reader: WindowReader) -> Sample:
        return sample_windows([reader], self.shape, 4 * self.config.validation.windows)

    def trained(self, model: Model, objective: Any) -> Model:
        return model.with_part(objective.model, objective.head)


class HeadStage(FinetuneStage):
    """The head alone, on a pretrained network that the next stage will train too.

    A new head's gradients are noise. A network that follows them can settle on a wrong alignment for good.
    """

    def __init__(self, following: FinetuneStage) -> None:
        config = following.config
        super().__init__(config, following.classes, following.part, following.shape, following.vocabulary)
        self.name = "head"
        self.share = config.finetune.head_share

    def objective(self, model: Model) -> Objective:
        objective = super().objective(model)
        objective.model.requires_grad_(False)
        return objective


class FrozenSourceStage(FinetuneStage):
    """The source's frames are computed once, as a teacher's are, and the loader gives them."""

    def __init__(
        self, config: Config, shape: WindowShape, vocabulary: Vocabulary, cache: TeacherCache, precision: str
    ) -> None:
        super().__init__(config, {}, FrozenSource.part, shape, vocabulary)
        self.kind = self.name = "head"
        self.cache = cache
        self.source_settings = FrozenSourceSettings(
            checkpoint=config.frozen_source,
            layer=as_list(config.layer),
            precision="bf16" if precision == "bf16" else "fp32",
            sha256=cache.source.identity["sha256"],
            source_dim=cache.source.dim,
            axes=cache.dim,
        )

    def network(self, model: Model) -> FrozenSource:
        return FrozenSource(self.source_settings)

    def prepare(
        self, objective: Any, start: ModelFile | None, reader: WindowReader, batches_so_far: int
    ) -> None:
        log.info("Training a head on %s, which stays frozen.", self.cache.source.title)
        mean, axes = self.cache.principal_axes()
        objective.model.load_state_dict({"mean": mean, "axes": axes})

    def annotators(self, table: Table) -> dict[str, Annotator]:
        return super().annotators(table) | {"features": self.cache.frames_of(table)}

    def fingerprints(self, table: Table) -> dict[str, str]:
        return super().fingerprints(table) | {"checkpoint": self.cache.folder.name}
