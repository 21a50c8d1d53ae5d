"""Fine-tuning: CTC on a transcript's characters or tokens, or one class per utterance."""

from torch import Tensor, nn
from torch.nn import functional as F

from cpc_speech.model.layers.masks import padding_mask_of
from cpc_speech.model.networks.base import Network
from cpc_speech.model.objectives.base import Inputs, Objective, ParameterGroup, Totals, total
from cpc_speech.model.objectives.settings import FinetuneSettings
from cpc_speech.model.recogniser import LabelHead
from cpc_speech.model.vocabulary import PADDING, Vocabulary


class Supervised(Objective):
    model: Network
    settings: FinetuneSettings

    def __init__(self, model: Network, settings: FinetuneSettings, vocabulary: Vocabulary) -> None:
        super().__init__(model, settings)
        self.head = LabelHead(model.hidden_dim, settings, vocabulary)
        model.requires_grad_(not settings.frozen)

    def parameter_groups(self) -> list[ParameterGroup]:
        return [
            ParameterGroup(self.model.part, [self.model], self.settings.model_rate),
            ParameterGroup("head", [self.head]),
        ]

    def output_layers(self) -> list[nn.Module]:
        return [self.head.output]

    def forward(self, batch: Inputs) -> Totals:
        labels = batch.labels
        assert labels is not None
        hidden = self.model.hidden(batch.heard) if batch.features is None else batch.features.float()
        positions = batch.lengths // self.model.hop
        logits = self.head(hidden, padding_mask_of(positions, hidden.shape[1]))
        sizes = (labels != PADDING).sum(1) * (positions > 0)  # a file that turned out to be bad has no length
        if self.head.is_ctc:
            by_time = logits.log_softmax(2).transpose(0, 1)
            blank = logits.shape[2] - 1
            # It is infinite where a change of speed has left too few positions.
            loss = F.ctc_loss(
                by_time, labels.clamp(min=0), positions, sizes, blank, "sum", zero_infinity=True
            )
        else:
            loss = (F.cross_entropy(logits[:, 0], labels[:, 0], reduction="none") * sizes).sum()
        totals = {"loss": total(loss, sizes.sum())}
        return totals if self.training else totals | self._errors(logits, positions, labels, sizes)

    def _errors(self, logits: Tensor, positions: Tensor, labels: Tensor, sizes: Tensor) -> Totals:
        vocabulary = self.head.vocabulary
        rows = sizes.nonzero()[:, 0].tolist()
        predictions = [self.head.decode(logits[row, : positions[row]]) for row in rows]
        references = [vocabulary.decode(labels[row, : sizes[row]].tolist()) for row in rows]
        errors = vocabulary.errors(predictions, references)
        return {name: logits.new_tensor(edits_and_length) for name, edits_and_length in errors.items()}
