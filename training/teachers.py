"""Teachers: a trained part's hidden state, or the cached frames of any feature source."""

from pathlib import Path

from torch import Tensor
from torch.nn import functional as F

from cpc_speech.configs.schema import Config
from cpc_speech.data.table import Table
from cpc_speech.model.bundle import NetworkClasses
from cpc_speech.model.errors import InputError
from cpc_speech.model.networks.base import Network
from cpc_speech.model.objectives.base import Inputs
from cpc_speech.model.objectives.teacher import Teacher
from cpc_speech.model.settings import FRAMES_PER_SECOND
from cpc_speech.tracking.records import locate_source
from cpc_speech.training.process.hardware import Hardware
from cpc_speech.validation.sources.base import FeatureSource
from cpc_speech.validation.sources.opening import open_source
from cpc_speech.validation.sources.stored import StoredFeatures


class PartTeacher(Teacher):
    """A part that an earlier stage trained. It runs on each batch."""

    def __init__(self, network: Network) -> None:
        self.network = network.eval()
        self.dim = network.hidden_dim
        self.hop = network.hop

    def frames(self, batch: Inputs, power: Tensor | None) -> Tensor:
        lacking = -batch.audio.shape[1] % self.hop
        return self.network.hidden(F.pad(batch.audio, (0, lacking)) if lacking else batch.audio, power)


class CachedTeacher(Teacher):
    """Its frames were computed beforehand, and the loader gives them as each batch's labels."""

    def __init__(self, dim: int, hop: int) -> None:
        self.dim = dim
        self.hop = hop

    def frames(self, batch: Inputs, power: Tensor | None) -> Tensor:
        assert batch.labels is not None
        return batch.labels


def open_teacher(
    config: Config, corpus: Table, hardware: Hardware, networks: NetworkClasses
) -> FeatureSource:
    """What `teacher`, `layer` and `frame_rate` name."""
    name = config.teacher
    if not name:
        raise InputError(
            "the stage distil needs teacher: hf:NAME, a run, a model file or a folder of features"
        )
    place = locate_source(name, config.log_dir)
    if isinstance(place, Path) and place.is_dir() and not any(place.glob("*.safetensors")):
        if config.layer:
            raise InputError(f"teacher={name} is a folder of features, which has no layers")
        return StoredFeatures(place, corpus, config.frame_rate)
    if config.frame_rate != FRAMES_PER_SECOND:
        raise InputError(f"frame_rate describes a folder of features, which teacher={name} is not")
    precision = hardware.precision if name.startswith("hf:") else "fp32"
    return open_source(place, config.layer, hardware.device, networks, precision)
