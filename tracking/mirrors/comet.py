"""The Comet mirror. It works in a thread of its own, so a slow network cannot hold up a step."""

import logging
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import SAMPLE_RATE
from cpc_speech.tracking.tracker import Tracker

log = logging.getLogger("cpc")

SECONDS_TO_FINISH = 30
BACKLOG = 100_000


def require_comet() -> None:
    if not find_spec("comet_ml"):
        raise InputError("comet=True needs the comet_ml package: pip install comet_ml")


class Comet(Tracker):
    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        # Not in the thread: comet_ml imports IPython, and matplotlib fails on finding that half imported.
        with suppress(Exception):  # the thread reports it
            import_module("comet_ml")
        self.calls: queue.Queue[Callable[[Any], Any] | None] = queue.Queue(BACKLOG)
        self.thread = threading.Thread(target=self._work, args=(name, settings), daemon=True)
        self.thread.start()

    def _work(self, name: str, settings: dict[str, Any]) -> None:
        try:
            import comet_ml

            # Left on, these would upload the code, the git patch and the environment's secrets.
            only_what_we_send = comet_ml.ExperimentConfig(
                name=name,
                log_code=False,
                log_graph=False,
                log_git_metadata=False,
                log_git_patch=False,
                log_env_details=False,
                parse_args=False,
                auto_output_logging="",  # off; False would be read as an unknown mode
                auto_param_logging=False,
                auto_metric_logging=False,
                display_summary_level=0,
            )
            experiment = comet_ml.start(experiment_config=only_what_we_send)
            experiment.log_parameters(settings)
            while call := self.calls.get():
                call(experiment)
            experiment.end()
        except Exception as error:
            log.warning("Comet stopped, and the run goes on without it: %s", error)

    def _send(self, call: Callable[[Any], Any] | None) -> None:
        if self.thread.is_alive():
            self.calls.put_nowait(call)

    def metrics(self, step: int, values: dict[str, float]) -> None:
        self._send(lambda experiment: experiment.log_metrics(values, step=step))

    def figure(self, step: int, tag: str, image: np.ndarray) -> None:
        self._send(lambda experiment: experiment.log_image(image, name=tag, step=step))

    def audio(self, step: int, tag: str, samples: np.ndarray) -> None:
        name = f"{tag.replace('/', '-')}.wav"
        self._send(lambda experiment: experiment.log_audio(samples, SAMPLE_RATE, file_name=name, step=step))

    def artifact(self, path: Path) -> None:
        if path.suffix == ".safetensors":
            self._send(lambda experiment: experiment.log_model("best", str(path)))

    def close(self) -> None:
        self._send(None)
        self.thread.join(SECONDS_TO_FINISH)
