"""Running the real command, and reading what it recorded."""

import json
import os
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]


class Finished(NamedTuple):
    output: str
    seconds: float
    peak_mb: float


def measure(*command: object, check: bool = True, root: Path = ROOT) -> Finished:
    began = time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(list(map(str, command)), cwd=root, **pipes) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if check and status:
        raise SystemExit(f"{command} failed:\n{output}")
    return Finished(output, time.perf_counter() - began, usage.ru_maxrss / 1024)


def cpc(command: str, *words: object, check: bool = True, root: Path = ROOT) -> Finished:
    return measure(sys.executable, "main.py", command, "with", *words, check=check, root=root)


def newest_run(log_dir: Path) -> Path:
    return max(log_dir.glob("[0-9]*"), key=lambda folder: int(folder.name))


def read_json(path: Path) -> dict:
    return json.loads(path.read_bytes())


def step_times(run: Path) -> dict[int, datetime]:
    """When each logged step ended."""
    series = read_json(run / "metrics.json")["loss.train"]
    return dict(zip(series["steps"], map(datetime.fromisoformat, series["timestamps"]), strict=True))
