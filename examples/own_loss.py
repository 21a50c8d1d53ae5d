"""Your own loss: autoregressive predictive coding (Chung et al. 2019), which regresses on later log-mels.

    python main.py with objective=examples/own_loss.py:PredictMels custom.ahead=5

It trains the CPC network of any recipe. The trainer supplies resuming, ranks, mixed precision and tracking.
"""

import torch
from pydantic import Field
from torch import nn
from torchaudio.transforms import MelSpectrogram

from cpc_speech.api import Inputs, Objective, Settings, Totals, total

FRAME = 160  # samples
MELS = 40


class PredictionSettings(Settings):
    ahead: int = Field(3, ge=1, le=20)  # frames


class PredictMels(Objective):
    custom = PredictionSettings()

    def __init__(self, model, settings) -> None:
        super().__init__(model, settings)
        self.mels = MelSpectrogram(n_fft=400, hop_length=FRAME, n_mels=MELS)
        self.head = nn.Linear(model.dim(), MELS)

    def forward(self, batch: Inputs) -> Totals:
        features = self.model(batch.heard)
        frames = features.shape[1]
        ahead = self.custom.ahead
        with torch.autocast(features.device.type, enabled=False):
            log_mels = (self.mels(batch.audio) + 1e-4).log().transpose(1, 2)
        targets = log_mels[:, ahead:frames]
        errors = (self.head(features[:, :-ahead]) - targets).abs().mean(2)
        errors_of_the_mean = (targets - targets.mean(1, keepdim=True)).abs().mean(2)

        times = torch.arange(ahead, frames, device=features.device)
        padding_mask = times < batch.lengths[:, None] // FRAME
        count = padding_mask.sum()
        return {
            "loss": total((errors * padding_mask).sum(), count),
            "loss.of_the_mean": total((errors_of_the_mean * padding_mask).sum(), count),  # only logged
        }
