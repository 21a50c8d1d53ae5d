"""Features that need no training, to stand beside a model's."""

import torch
from torch import Tensor
from torchaudio.functional import create_dct

from cpc_speech.model.cpc import CPC
from cpc_speech.model.features import Extractor
from cpc_speech.model.layers.frontend import LogMel
from cpc_speech.model.settings import FRAME, MEL_REACH, MELS
from cpc_speech.validation.sources import NetworkSource

CEPSTRA = 13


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


def baselines(source: NetworkSource, seed: int = 0) -> dict[str, NetworkSource]:
    model = source.extractor
    assert isinstance(model, CPC)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        untrained = type(model)(model.settings)
    untrained.load_state_dict(dict(model.named_buffers()), strict=False)  # the input's statistics
    networks = {"untrained": untrained, "logmel": LogMelFeatures(), "mfcc": MFCC()}
    return {
        name: NetworkSource(each.eval().to(model.device), source.layer) for name, each in networks.items()
    }
