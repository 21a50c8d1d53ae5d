"""How scanning, the table and the loader scale. Makes its files in a temporary folder."""

import argparse
import itertools
import os
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import soundfile

from benchmarks.common import measure
from cpc_speech.configs.data import DataSettings
from cpc_speech.data.corpus import load_corpus

LINKS_PER_FILE = 1000


def make_corpus(folder: Path, rows: int) -> Path:
    """A manifest of distinct paths. They are hard links, which spares the disk but not the scan."""
    lines = ["path,speaker\n"]
    for number in range(rows):
        speaker, index = divmod(number, LINKS_PER_FILE)
        path = f"audio/{speaker}/utterance-{speaker}-{index}.wav"
        if index:
            os.link(f"{folder}/audio/{speaker}/utterance-{speaker}-0.wav", f"{folder}/{path}")
        else:
            (folder / path).parent.mkdir(parents=True)
            soundfile.write(folder / path, np.zeros(24_000), 16_000)
        lines.append(f"{path},{speaker}\n")
    (folder / "list.csv").write_text("".join(lines))
    return folder / "list.csv"


def loaded_in_new_process(manifest: Path | None) -> tuple[float, float]:
    call = (
        f"load_corpus({str(manifest)!r}, None, DataSettings(cache_dir={str(manifest.parent)!r}))"
        if manifest
        else ""
    )
    finished = measure(sys.executable, "-c", f"from benchmarks.data import *; {call}")
    return finished.seconds, finished.peak_mb


def batches_of(table, workers: int, settings: DataSettings | None = None):
    from cpc_speech.data.batches.loader import WindowReader, load_batches
    from cpc_speech.data.batches.plan import BatchPlan, WindowShape

    shape = WindowShape(20480, 320, 960, 2240)
    plan = BatchPlan(table, shape, dict.fromkeys(shape.windows_per_bucket(table.length), 64), 1, 0)
    batches = load_batches(
        WindowReader(table, settings), map(plan.__getitem__, itertools.count()), workers, False
    )
    return plan.batches_per_epoch, closing(batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="real speech, for the loader's speed")
    parser.add_argument("--rows", type=int, default=1_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        idle_mb = loaded_in_new_process(None)[1]
        manifests = {}
        for rows in (options.rows // 10, options.rows):
            manifests[rows] = manifest = make_corpus(Path(scratch, str(rows)), rows)
            (first, _), (again, peak) = loaded_in_new_process(manifest), loaded_in_new_process(manifest)
            print(f"{rows:,} rows: scan {first:.1f} s, then {again:.1f} s and {peak - idle_mb:.0f} MB more")

        settings = DataSettings(cache_dir=scratch)
        for name, decode_once in {"files": False, "the decoded cache": True}.items():
            chosen = DataSettings(cache_dir=scratch, decode_once=decode_once)
            table = load_corpus(os.path.abspath(options.corpus), None, chosen).table
            with batches_of(table, 0, chosen)[1] as batches:
                for _ in range(2):  # the first pass warms the page cache
                    began = time.process_time()
                    windows = sum(len(loaded.batch.audio) for loaded in itertools.islice(batches, 100))
                pace = windows / (time.process_time() - began)
                print(f"Loader on one core, from {name}: {pace:,.0f} windows/s")

        per_epoch, loader = batches_of(
            load_corpus(str(manifests[options.rows // 10]), None, settings).table, 2
        )
        with loader as batches:
            for epoch in range(1, 4):
                sum(1 for _ in itertools.islice(batches, per_epoch))
                family = [psutil.Process(), *psutil.Process().children()]
                used = sum(process.memory_full_info().pss for process in family) / 2**20
                print(
                    f"After epoch {epoch} of {options.rows // 10:,} rows with 2 workers: {used:.0f} MB in all"
                )


if __name__ == "__main__":
    main()
