"""What frozen features keep: a small per-frame network rebuilds the log-mel from them."""

import numpy as np
import torch
from torch import Tensor, nn
from torchaudio.transforms import GriffinLim

from cpc_speech.model.layers.frontend import LogMel
from cpc_speech.model.settings import FRAME, MEL_WINDOW, MELS

HIDDEN, BATCH, LEARNING_RATE = 512, 256, 2e-3


class Decoder:
    def __init__(self, features: np.ndarray, log_mel: np.ndarray, steps: int) -> None:
        x, y = torch.from_numpy(features), torch.from_numpy(log_mel)
        self.mean, self.deviation, self.centre = x.mean(0), x.std(0) + 1e-6, y.mean(0)
        self.layers = nn.Sequential(nn.Linear(x.shape[1], HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, MELS))
        optimiser = torch.optim.Adam(self.layers.parameters(), LEARNING_RATE, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
        for _ in range(steps):
            rows = torch.randint(len(x), (BATCH,))
            optimiser.zero_grad()
            (self._decode(x[rows]) - y[rows]).abs().mean().backward()
            optimiser.step()
            schedule.step()

    def _decode(self, features: Tensor) -> Tensor:
        return self.centre + self.layers((features - self.mean) / self.deviation)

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
    power = torch.from_numpy(log_mel).exp() @ torch.linalg.pinv(LogMel().mel.mel_scale.fb)
    return GriffinLim(MEL_WINDOW, hop_length=FRAME)(power.clamp(min=0).T).numpy()
