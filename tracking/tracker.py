"""Where a command sends what it measures. The run folder is the record; the rest are mirrors."""

import io
import logging
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cpc_speech.data.files import write_atomically
from cpc_speech.tracking.curves import Curves

log = logging.getLogger("cpc")


class Mirror:
    """A tracker beside the run folder. It overrides what it can show."""

    def scalars(self, step: int, values: dict[str, float]) -> None: ...
    def histogram(self, step: int, tag: str, values: np.ndarray) -> None: ...
    def figure(self, step: int, tag: str, image: np.ndarray) -> None: ...
    def audio(self, step: int, tag: str, samples: np.ndarray) -> None: ...
    def embeddings(self, step: int, vectors: np.ndarray, labels: np.ndarray) -> None: ...
    def model(self, path: Path) -> None: ...
    def close(self) -> None: ...


class Tracker:
    def __init__(self, folder: Path, curves: Curves, info: dict[str, Any], mirrors: list[Mirror]) -> None:
        self.folder, self.curves, self.info, self.mirrors = folder, curves, info, mirrors
        self.results: dict[str, float] = {}

    def mirror(self, event: str, *details: Any) -> None:
        """Call a method of `Mirror` on each. One that fails is dropped, and the run goes on."""
        for mirror in list(self.mirrors):
            try:
                getattr(mirror, event)(*details)
            except Exception as error:
                self.mirrors.remove(mirror)
                log.warning("%s stopped, and the run goes on without it: %s", type(mirror).__name__, error)

    def metrics(self, step: int, values: dict[str, float]) -> None:
        self.curves.add(step, values)
        self.mirror("scalars", step, values)

    def set_results(self, results: dict[str, float]) -> None:
        """The figures that `runs` compares. They are stored as pairs: MongoDB dislikes dots in keys."""
        self.results = results
        self.info["results"] = [[name, value] for name, value in results.items() if np.isfinite(value)]

    def figure(self, step: int, tag: str, image: np.ndarray) -> None:
        """Show a figure, and keep its latest version in the run folder."""
        png = io.BytesIO()
        Image.fromarray(image).save(png, "png", compress_level=1)
        write_atomically(self.folder / f"{tag.lower().replace('/', '-')}.png", png.getbuffer())
        self.mirror("figure", step, tag, image)
