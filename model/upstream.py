"""s3prl's upstream interface: a list of waveforms to `hidden_states`."""

from torch import Tensor, nn
from torch.nn import functional as F

from .cpc import CPC
from .settings import FRAME


class Upstream(nn.Module):
    def __init__(self, model: CPC) -> None:
        super().__init__()
        self.model = model

    def get_downsample_rates(self, key: str = "hidden_states") -> int:
        return FRAME

    def forward(self, wavs: list[Tensor]) -> dict[str, list[Tensor]]:
        """One `[batch, frames, dim]` per layer, the best for phones last, padded to one width."""
        layers = self.model.layers[::-1]
        states = [
            nn.utils.rnn.pad_sequence([self.model(wav[None], layer)[0] for wav in wavs], True)
            for layer in layers
        ]
        width = max(state.shape[2] for state in states)
        return {"hidden_states": [F.pad(state, (0, width - state.shape[2])) for state in states]}
