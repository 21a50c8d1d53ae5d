"""What fine-tuning makes: a head on a network's hidden state, which writes transcripts or classes."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpc_speech.model.features.inference import Audio, as_samples, evaluating, finite_array
from cpc_speech.model.features.pieces import in_pieces
from cpc_speech.model.layers.blocks import Blocks, layer_norm
from cpc_speech.model.layers.dropout import dropout
from cpc_speech.model.layers.masks import draw_time_mask, masked_mean, padding_mask_of
from cpc_speech.model.layers.products import Linear
from cpc_speech.model.networks.base import Network
from cpc_speech.model.objectives.settings import FinetuneSettings
from cpc_speech.model.settings import SAMPLE_RATE
from cpc_speech.model.vocabulary import Vocabulary

BLANK_ODDS = 3  # of a new head: about three positions in four are blank


class LabelHead(nn.Module):
    """Residual blocks and a linear map to the symbols. CTC's blank is the last output."""

    def __init__(self, hidden_dim: int, settings: FinetuneSettings, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.settings = settings
        self.vocabulary = vocabulary
        self.is_ctc = vocabulary.kind != "classes"
        self.project = Linear(hidden_dim, settings.width)
        self.blocks = Blocks(settings.width, settings.layers, settings.dropout)
        self.output = Linear(settings.width, len(vocabulary.symbols) + int(self.is_ctc))
        if self.is_ctc:  # otherwise the blocks learn to drown their input in a constant, and may stay so
            self.output.bias.data[-1] += math.log(BLANK_ODDS * len(vocabulary.symbols))

    def forward(self, hidden: Tensor, padding_mask: Tensor) -> Tensor:
        """Logits, `[batch, positions, outputs]`. For classes there is one position."""
        x = layer_norm(hidden)
        if self.training and self.settings.mask:
            x = x * ~draw_time_mask(len(x), x.shape[1], self.settings.mask, x.device)
        x = self.project(dropout(x, self.settings.dropout, self.training))
        x = layer_norm(self.blocks(x, padding_mask))
        return self.output(x if self.is_ctc else masked_mean(x, padding_mask.to(x.dtype))).float()

    @torch.no_grad()
    def start_from(self, earlier: "LabelHead") -> None:
        """Take the weights of a head of the same size, and its outputs for the symbols that both have."""
        self.project.load_state_dict(earlier.project.state_dict())
        self.blocks.load_state_dict(earlier.blocks.state_dict())
        if self.vocabulary.kind != earlier.vocabulary.kind:
            return
        known = earlier.vocabulary.numbers
        rows = {row: known[symbol] for symbol, row in self.vocabulary.numbers.items() if symbol in known}
        if self.is_ctc:
            rows[-1] = -1
        for row, earlier_row in rows.items():
            self.output.weight[row] = earlier.output.weight[earlier_row]
            self.output.bias[row] = earlier.output.bias[earlier_row]

    def decode(self, logits: Tensor) -> str:
        """One utterance's `[positions, outputs]`, greedily."""
        if not self.is_ctc:
            return self.vocabulary.decode([int(logits.mean(0).argmax())])
        best = logits.argmax(1).unique_consecutive()
        return self.vocabulary.decode(best[best < len(self.vocabulary.symbols)].tolist())


class Recogniser(nn.Module):
    """A fine-tuned model, ready for `predict`."""

    def __init__(self, network: Network, head: LabelHead, uses_bf16: bool = False) -> None:
        super().__init__()
        self.uses_bf16 = uses_bf16
        self.network = network
        self.head = head
        self.vocabulary = head.vocabulary

    def forward(self, audio: Tensor) -> Tensor:
        """`[batch, samples]` in one pass, to logits `[batch, positions, outputs]`. A class's are repeated."""
        hop = self.network.hop
        hidden = self.network.hidden(F.pad(audio, (0, hop - audio.shape[1] % hop)))
        # The last position is only partly audio, if at all. It counts where it is the only one.
        whole = (torch.ones_like(hidden[:, :, 0]).sum(1).long() - 1).clamp(min=1)
        logits = self.head(hidden, padding_mask_of(whole, hidden.shape[1]))
        return logits.expand(-1, hidden.shape[1], -1)[:, : whole[0]]

    def logits(self, audio: Audio, sample_rate: int = SAMPLE_RATE) -> np.ndarray:
        """`[positions, outputs]`, of whatever `features` takes."""
        samples = as_samples(audio, sample_rate)
        return np.concatenate(list(self.blocks(lambda start, end: samples[start:end], len(samples))))

    def blocks(self, read: Callable[[int, int], np.ndarray], samples: int) -> Iterator[np.ndarray]:
        """One recording's logits, a piece at a time. `read` gives its samples from a start to an end."""

        def work(piece: np.ndarray) -> np.ndarray:
            with evaluating(self):
                return finite_array(self(torch.tensor(piece, device=self.network.device)[None])[0])

        return in_pieces(work, read, samples, self.network.hop, self.network.hop)

    def predict(self, audio: Audio, sample_rate: int = SAMPLE_RATE) -> str:
        """The transcript, by greedy decoding, or the class."""
        return self.head.decode(torch.from_numpy(self.logits(audio, sample_rate)))
