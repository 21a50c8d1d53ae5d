"""The TensorBoard mirror, at full resolution."""

import json
import threading
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from cpc_speech.model.settings import SAMPLE_RATE
from cpc_speech.tracking.tracker import HEADLINES, Tracker

CHARTS = {
    "Health": {
        "Held-out loss beside chance": ["Multiline", ["Loss/valid$", "Loss/valid_chance", "Loss/train$"]],
        "Accuracy per predicted step beside chance": ["Multiline", ["Prediction/valid_"]],
        "Speaker accuracy beside baselines": ["Multiline", ["Speaker/"]],
        "Gradient norm per group": ["Multiline", ["Gradient/"]],
    }
}


def tag_of(name: str) -> str:
    """`loss.train` becomes `Loss/train`."""
    group, _, rest = name.partition(".")
    return f"{group.capitalize()}/{rest}"


def _quiet_writer_faults(args: threading.ExceptHookArgs) -> None:
    """The writer's thread dies on a full disk. The next write raises that, and is reported."""
    if not type(args.thread).__module__.startswith("tensorboard"):
        threading.__excepthook__(args)


class TensorBoard(Tracker):
    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.excepthook = threading.excepthook
        threading.excepthook = _quiet_writer_faults
        self.writer = SummaryWriter(folder, max_queue=10_000, flush_secs=10)
        lines = (f"    {key} = {json.dumps(value, ensure_ascii=False)}" for key, value in settings.items())
        self.writer.add_text("Config", "\n".join(lines))  # indented, so Markdown leaves it alone
        self.writer.add_custom_scalars(CHARTS)
        # Written by hand because `add_hparams` would make a second run of them.
        plain = {
            key: value if isinstance(value, int | float) else str(value) for key, value in settings.items()
        }
        assert self.writer.file_writer
        experiment, session_start, _ = hparams(plain, {tag_of(name): 0 for name in HEADLINES})
        self.writer.file_writer.add_summary(experiment)
        self.writer.file_writer.add_summary(session_start)

    def metrics(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.writer.add_scalar(tag_of(name), value, step)

    def histogram(self, step: int, tag: str, values: np.ndarray) -> None:
        finite = values[np.isfinite(values)]
        if len(finite):
            self.writer.add_histogram(tag, finite, step, bins=64)  # type: ignore[arg-type]

    def figure(self, step: int, tag: str, image: np.ndarray) -> None:
        self.writer.add_image(tag, image, step, dataformats="HWC")

    def audio(self, step: int, tag: str, samples: np.ndarray) -> None:
        self.writer.add_audio(tag, samples.clip(-1, 1), step, SAMPLE_RATE)

    def embeddings(self, step: int, vectors: np.ndarray, labels: np.ndarray) -> None:
        names = [" ".join(label.split()) or "unknown" for label in labels]
        self.writer.add_embedding(vectors, names, global_step=step, tag="speakers")

    def close(self) -> None:
        self.writer.close()
        threading.excepthook = self.excepthook
