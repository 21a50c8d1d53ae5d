"""The best held-out value so far, with the model file that gave it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from cpc_speech.data.files import write_atomically


@dataclass
class Best:
    path: Path
    higher_is_better: bool
    value: float | None = None
    step: int = 0
    file: BinaryIO | None = None  # kept open, so that a user may move it away in mid-run

    def is_beaten_by(self, value: float) -> bool:
        if not math.isfinite(value):
            return False
        return self.value is None or (value > self.value if self.higher_is_better else value < self.value)

    def replace(self, value: float, step: int, model: bytes) -> None:
        self.close()
        write_atomically(self.path, model)
        self.value, self.step, self.file = value, step, self.path.open("rb")

    def state_dict(self) -> dict[str, Any] | None:
        if not self.file:
            return None
        self.file.seek(0)
        model = torch.from_numpy(np.fromfile(self.file, np.uint8))
        return {"value": self.value, "step": self.step, "model": model}

    def close(self) -> None:
        if self.file:
            self.file.close()
