"""Your own loss: autoregressive predictive coding (Chung et al. 2019), which regresses on later log-mels.

    python main.py with streaming objective=examples/own_loss.py:PredictMels

The trainer supplies resuming, ranks, mixed precision and tracking.
"""

import torch
from torch import nn

from cpc_speech.api import Inputs, Objective, Totals, total

AHEAD = 3


class PredictMels(Objective):
    def __init__(self, model, settings) -> None:
        super().__init__(model, settings)
        self.head = nn.Linear(model.dim("context"), model.frontend.channels)

    def forward(self, batch: Inputs) -> Totals:
        mels = self.model.frontend(batch.audio)[:, AHEAD:]
        contexts = self.model(batch.audio, "context")[:, :-AHEAD]
        errors = (self.head(contexts) - mels).abs().mean(2)
        frames = torch.arange(AHEAD, AHEAD + errors.shape[1], device=errors.device)
        real = frames < batch.lengths[:, None] // 160  # the rest is padding
        return {
            "loss": total((errors * real).sum(), real.sum()),
            "loss.of_the_mean": total((mels.abs().mean(2) * real).sum(), real.sum()),  # only logged
        }
