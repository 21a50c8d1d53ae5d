"""Fine-tuning: CTC on a transcript's characters or tokens, or one class per utterance."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..cpc import CPC
from ..features import evaluating, in_pieces
from ..layers.blocks import Blocks, hidden_spans, normalise
from ..layers.dropout import dropout
from ..layers.spectrum import Perturbation, masked_mean
from ..settings import FinetuneSettings, LossSettings
from ..vocabulary import PADDING, Vocabulary
from .base import Inputs, Objective, Totals, total


class Supervised(Objective):
    """The network's hidden state, then blocks of its own and a linear map. CTC's blank is the last output."""

    def __init__(
        self, model: CPC, settings: LossSettings, task: FinetuneSettings, vocabulary: Vocabulary
    ) -> None:
        super().__init__(model, settings)
        self.task, self.vocabulary, self.is_ctc = task, vocabulary, vocabulary.kind != "classes"
        self.project = nn.Linear(model.hidden_dim, task.width)
        self.blocks = Blocks(task.width, task.layers, task.dropout)
        self.head = nn.Linear(task.width, len(vocabulary.symbols) + self.is_ctc)
        model.requires_grad_(not task.frozen)

    def rate_of(self, name: str) -> float:
        return self.task.model_rate if name.startswith("model.") else 1

    def describe(self) -> dict[str, str]:
        return {"finetune": self.task.model_dump_json(), "vocabulary": self.vocabulary.model_dump_json()}

    def scores(self, audio: Tensor, lengths: Tensor) -> Tensor:
        """`[batch, positions, outputs]`, with one position for classes."""
        change = Perturbation(self.settings.warp, self.settings.colour) if self.training else None
        hidden = normalise(self.model.hidden(audio, change))
        real = (torch.arange(hidden.shape[1], device=audio.device) < lengths[:, None] // self.model.hop)[
            ..., None
        ]
        if self.training and self.task.mask:
            hidden = hidden * ~hidden_spans(len(hidden), hidden.shape[1], self.task.mask, audio.device)
        x = normalise(self.blocks(self.project(dropout(hidden, self.task.dropout * self.training)), real))
        return self.head(x if self.is_ctc else masked_mean(x, real.to(x.dtype))).float()

    def forward(self, batch: Inputs) -> Totals:
        assert batch.labels is not None
        scores = self.scores(batch.audio if batch.augmented is None else batch.augmented, batch.lengths)
        positions, labels = batch.lengths // self.model.hop, batch.labels
        sizes = (labels != PADDING).sum(1) * (positions > 0)  # a file that turned out to be bad has no length
        if self.is_ctc:
            # Infinite where a change of speed has left too few positions.
            by_time, blank = scores.log_softmax(2).transpose(0, 1), scores.shape[2] - 1
            loss = F.ctc_loss(
                by_time, labels.clamp(min=0), positions, sizes, blank, "sum", zero_infinity=True
            )
        else:
            loss = (F.cross_entropy(scores[:, 0], labels[:, 0], reduction="none") * sizes).sum()
        totals = {"loss": total(loss, sizes.sum())}
        if not self.training:
            rows = sizes.nonzero()[:, 0].tolist()
            predictions = [self._decode(scores[row, : positions[row]]) for row in rows]
            truths = [self.vocabulary.decode(labels[row, : sizes[row]].tolist()) for row in rows]
            totals |= {
                name: loss.new_tensor(pair)
                for name, pair in self.vocabulary.errors(predictions, truths).items()
            }
        return totals

    def _decode(self, scores: Tensor) -> str:
        if not self.is_ctc:
            return self.vocabulary.decode([int(scores.mean(0).argmax())])
        best = scores.argmax(1).unique_consecutive()
        return self.vocabulary.decode(best[best < len(self.vocabulary.symbols)].tolist())

    def predict(self, audio: np.ndarray) -> str:
        """The transcript, by greedy decoding, or the class of `[samples]` at 16 kHz."""
        hop, device = self.model.hop, self.model.device

        def work(piece: np.ndarray) -> Tensor:
            padded = F.pad(torch.from_numpy(piece), (0, hop - len(piece) % hop))[None].to(device)
            positions = max(1, len(piece) // hop)
            scores = self.scores(padded, torch.tensor([positions * hop], device=device))[0]
            return scores[:positions].expand(positions, -1)

        with evaluating(self):
            return self._decode(torch.cat([*in_pieces(work, lambda a, b: audio[a:b], len(audio), hop, hop)]))
