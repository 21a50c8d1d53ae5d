"""What frozen features keep: a small per-frame network rebuilds the log-mel from them."""

import numpy as np
import torch
from torch import Tensor, nn
from torchaudio.transforms import GriffinLim

from cpc_speech.model.layers.frontend import LogMel
from cpc_speech.model.settings import FRAME, MEL_WINDOW, MELS

HIDDEN = 512
BATCH = 256
LEARNING_RATE = 2e-3


class Decoder:
    def __init__(self, features: np.ndarray, log_mel: np.ndarray, steps: int) -> None:
        x = torch.from_numpy(features)
        y = torch.from_numpy(log_mel)
        self.mean = x.mean(0)
        self.deviation = x.std(0) + 1e-6
        self.mean_log_mel = y.mean(0)
        self.layers = nn.Sequential(nn.Linear(x.shape[1], HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, MELS))
        optimiser = torch.optim.Adam(self.layers.parameters(), LEARNING_RATE, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
        for _ in range(steps):
            rows = torch.randint(len(x), (BATCH,))
            optimiser.zero_grad()
            loss = nn.functional.l1_loss(self._decode(x[rows]), y[rows])
            loss.backward()
            optimiser.step()
            schedule.step()

    def _decode(self, features: Tensor) -> Tensor:
        return self.mean_log_mel + self.layers((features - self.mean) / self.deviation)

    @torch.no_grad()
    def __call__(self, features: np.ndarray) -> np.ndarray:
        return self._decode(torch.from_numpy(features)).numpy()


def reconstruction_errors(rebuilt: np.ndarray, log_mel: np.ndarray) -> dict[str, float]:
    """L1 on log-mels, and spectral convergence on their magnitudes."""
    magnitude = np.exp(log_mel / 2)
    convergence = np.linalg.norm(np.exp(rebuilt / 2) - magnitude) / np.linalg.norm(magnitude)
    return {"l1": float(np.abs(rebuilt - log_mel).mean()), "spectral_convergence": float(convergence)}


def to_audio(log_mel: np.ndarray) -> np.ndarray:
    """Griffin-Lim on the least-squares spectrum."""
    power = torch.from_numpy(log_mel).exp() @ torch.linalg.pinv(LogMel().filters)
    return GriffinLim(MEL_WINDOW, hop_length=FRAME)(power.clamp(min=0).T).numpy()
