"""What a run adds to its config, so that the config runs it again exactly or says why it cannot."""

import json
import logging
from pathlib import Path

import torch

from cpc_speech.configs.schema import Config
from cpc_speech.configs.training import Recorded
from cpc_speech.data.system.files import write_atomically
from cpc_speech.data.table import hash_texts
from cpc_speech.training.loop.clock import format_readings
from cpc_speech.training.loop.schedule import Progress

log = logging.getLogger("cpc")


def record_conditions(config: Config, fingerprints: dict[str, str], precision: str) -> Recorded:
    """This run's. The config's are those of the run that it comes from, if any."""
    earlier = config.recorded
    corpus = f"{int(hash_texts(['/'.join(fingerprints.values())])[0]) % 2**64:016x}"
    threads = torch.get_num_threads()
    differences = []
    if earlier.corpus not in (None, corpus):
        differences.append("another corpus")
    if earlier.precision not in (None, precision):
        differences.append(f"precision={earlier.precision} (this one has {precision})")
    if earlier.threads not in (None, threads):
        differences.append(f"OMP_NUM_THREADS={earlier.threads} (this one has {threads})")
    if differences:
        log.warning(
            "The weights will differ from the earlier run's, which had %s.", " and ".join(differences)
        )

    clock = earlier.clock if earlier.max_minutes == config.max_minutes else None
    if clock:
        log.info(
            "Taking the earlier run's steps (%s). Set recorded.clock=None to go by the time.",
            earlier.steps,
        )
    return Recorded(
        corpus=corpus,
        precision=precision,
        threads=threads,
        max_minutes=config.max_minutes,
        clock=clock,
        steps=earlier.steps if clock else None,
    )


def record_steps(folder: Path, progress: Progress) -> None:
    """Into the config.json of a run that has ended."""
    path = folder / "config.json"
    stored = json.loads(path.read_bytes())
    stored["recorded"] |= {
        "steps": ", ".join(f"{stage}: {steps}" for stage, steps in progress.steps_by_stage.items()),
        "clock": format_readings(progress.readings or {}) or None,
    }
    write_atomically(path, json.dumps(stored, indent=2, sort_keys=True).encode())
