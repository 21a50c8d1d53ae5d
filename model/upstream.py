"""s3prl's upstream interface: a list of waveforms to `hidden_states`."""

from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from cpc_speech.model.bundle import Model
from cpc_speech.model.settings import FRAME


class Upstream(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def get_downsample_rates(self, key: str = "hidden_states") -> int:
        return FRAME

    def train(self, mode: bool = True) -> "Upstream":
        """The model stays in evaluation mode, so that its features are never those of perturbed audio."""
        super().train(mode)
        self.model.eval()
        return self

    def forward(self, wavs: list[Tensor]) -> dict[str, list[Tensor]]:
        """One `[batch, frames, dim]` per layer, the best for phones last, padded to one width."""
        states = []
        for layer in reversed(self.model.layers):
            utterances = [self.model(wav[None], layer)[0] for wav in wavs]
            states.append(pad_sequence(utterances, batch_first=True))
        width = max(state.shape[2] for state in states)
        return {"hidden_states": [F.pad(state, (0, width - state.shape[2])) for state in states]}
