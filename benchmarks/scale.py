"""Time and peak memory at sizes that the corpus at hand does not have: more speakers, and more hours."""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.common import cpc
from cpc_speech.data.corpus import load_corpus
from cpc_speech.data.table import Table


def many_speakers(table: Table, speakers: int, folder: Path) -> list[str]:
    """The same audio in half-second segments, dealt out to made-up speakers."""
    lines = ["id,path,speaker,offset,duration"]
    for file, samples in zip(table.file, table.length, strict=True):
        for start in range(samples // 8000):
            lines.append(f"u{len(lines)},{file},s{len(lines) % speakers},{start / 2},0.5")
    (folder / "speakers.csv").write_text("\n".join(lines))
    return [f"corpus={folder}/speakers.csv"]


def many_hours(table: Table, phones: Path, copies: int, folder: Path) -> list[str]:
    """Each copy is a little quieter, so that it counts as other audio, and has speakers of its own."""
    for row in range(len(table)):
        audio = table.read(row)
        for copy in range(copies):
            (place := folder / "audio" / f"c{copy}x{table.speaker[row]}").mkdir(parents=True, exist_ok=True)
            soundfile.write(place / f"c{copy}x{table.id[row]}.wav", np.float32(0.98**copy) * audio, 16000)
    lines = phones.read_text().splitlines(keepends=True)
    (folder / "phones.ctm").write_text("".join(f"c{copy}x{line}" for copy in range(copies) for line in lines))
    return [f"corpus={folder}/audio", f"phones={folder}/phones.ctm"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=os.path.abspath)
    parser.add_argument("phones", type=Path, help="a CTM file")
    parser.add_argument("checkpoint")
    parser.add_argument("--speakers", type=int, nargs="*", default=[250, 2500, 5994])
    parser.add_argument("--copies", type=int, nargs="*", default=[1, 10])
    parser.add_argument(
        "--commands",
        nargs="+",
        default=["probe", "abx", "units", "extract", "embed"],
        help="for the copies; predict takes a fine-tuned checkpoint",
    )
    options = parser.parse_args()
    table = load_corpus(options.corpus).table

    def show(size: str, command: str, folder: str, words: list[str]) -> None:
        places = [f"log_dir={folder}", f"out={folder}/out", f"data.cache_dir={folder}/cache"]
        alone = ["probe.baselines=false"] * (command == "probe")
        done = cpc(command, *words, *places, *alone, f"checkpoint={options.checkpoint}")
        for name in ("out", "cache"):
            shutil.rmtree(Path(folder, name), ignore_errors=True)
        print(f"{command}, {size}: {done.seconds:.1f} s, {done.peak_mb:.0f} MB", flush=True)

    for speakers in options.speakers:
        with tempfile.TemporaryDirectory() as folder:
            show(f"{speakers} speakers", "probe", folder, many_speakers(table, speakers, Path(folder)))
    for copies in options.copies:
        with tempfile.TemporaryDirectory() as folder:
            words = many_hours(table, options.phones, copies, Path(folder))
            for command in options.commands:
                takes_phones = command in ("probe", "abx", "units")
                show(f"{copies * table.hours:.1f} h", command, folder, words[: 1 + takes_phones])


if __name__ == "__main__":
    main()
