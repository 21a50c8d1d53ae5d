"""Features that need no training, to stand beside a model's."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torchaudio.functional import create_dct

from cpc_speech.data.corpus import BadFiles
from cpc_speech.data.table import Table
from cpc_speech.model.cpc import CPC
from cpc_speech.model.features import Extractor
from cpc_speech.model.layers.frontend import LogMel
from cpc_speech.model.settings import FRAME, MEL_REACH, MELS
from cpc_speech.model.storage import digest
from cpc_speech.validation.sources.base import FeatureSource, Result, Use
from cpc_speech.validation.sources.network import NetworkSource

CEPSTRA = 13
BASELINES = ("logmel", "mfcc", "standardised_mfcc")


class LogMelFeatures(Extractor):
    hop, reach = FRAME, (MEL_REACH, MEL_REACH)

    def __init__(self) -> None:
        super().__init__()
        self.mel = LogMel()

    def encode(self, audio: Tensor) -> list[Tensor]:
        return [self.mel(audio)]


class MFCC(LogMelFeatures):
    """13 cepstra with their first and second differences."""

    reach = (MEL_REACH + FRAME, MEL_REACH + FRAME)

    def encode(self, audio: Tensor) -> list[Tensor]:
        cepstra = self.mel(audio) @ create_dct(CEPSTRA, MELS, "ortho").to(audio.device)
        before = torch.cat([cepstra[:, :1], cepstra[:, :-1]], 1)
        after = torch.cat([cepstra[:, 1:], cepstra[:, -1:]], 1)
        return [cepstra, (after - before) / 2, after - 2 * cepstra + before]


def standardise(frames: np.ndarray) -> np.ndarray:
    if not len(frames):
        return frames
    centred = frames - frames.mean(0, np.float64)  # float32 leaves a mean behind in long recordings
    return (centred / (centred.std(0) + 1e-5)).astype(np.float32)


class Standardised(NetworkSource):
    """Each dimension has mean 0 and deviation 1 within each utterance."""

    def features(self, audio: np.ndarray) -> np.ndarray:
        return standardise(super().features(audio))

    def map(self, use: Use[Result], table: Table, bad_files: BadFiles) -> Iterator[tuple[int, Result]]:
        return super().map(
            lambda row, blocks: use(row, iter([standardise(np.concatenate([*blocks]))])), table, bad_files
        )


def baseline(name: str) -> NetworkSource:
    kind = Standardised if name == "standardised_mfcc" else NetworkSource
    source = kind((LogMelFeatures() if name == "logmel" else MFCC()).eval())
    source.identity = {"name": name, "sha256": name, "layer": None}
    return source


def baselines(source: FeatureSource, seed: int = 0) -> dict[str, FeatureSource]:
    """With the source's own network untrained, if it is one of ours."""
    found: dict[str, FeatureSource] = {name: baseline(name) for name in BASELINES}
    if not isinstance(source, NetworkSource) or not isinstance(model := source.extractor, CPC):
        return found
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        untrained = type(model)(model.settings)
    statistics = {name: x for name, x in model.named_buffers() if name.startswith(("frontend.", "cepstra."))}
    untrained.load_state_dict(statistics, strict=False)
    if model.settings.student_layers:  # random components of the right scale
        voice, weights = untrained.voice, model.voice.weights.cpu()
        centre = (weights * (means := model.voice.means.cpu())).sum(0)
        voice.variances[:] = (weights * (model.voice.variances.cpu() + (means - centre).square())).sum(0)
        voice.means.mul_(voice.variances.sqrt()).add_(centre)
    twin = NetworkSource(untrained.eval().to(model.device), source.layer)
    twin.identity = {"name": "untrained", "sha256": digest(untrained), "layer": source.layer}
    return {"untrained": twin, **found}
