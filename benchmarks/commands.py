"""Wall time and peak memory of every command, start-up included, on usual and unusual input."""

import argparse
import os
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path
from statistics import median

import numpy as np
import soundfile
import soxr

from benchmarks.common import cpc, measure, newest_run, recipe_words, step_times
from cpc_speech.configs.data import DataSettings
from cpc_speech.data.corpus import load_corpus
from cpc_speech.model.audio import read_audio

RECIPES = ("default", "paper", "modified")


def make_variants(corpus: str, folder: Path) -> None:
    """An hour of the corpus as one file, and ten minutes as MP3 at 44.1 kHz and as one-second clips."""
    table = load_corpus(corpus, None, DataSettings()).table
    for name in ("one hour-long file", "MP3 at 44.1 kHz", "one-second clips"):
        (folder / name).mkdir()
    with soundfile.SoundFile(folder / "one hour-long file" / "a.flac", "w", 16000, 1) as long:
        for row in np.random.default_rng(0).permutation(len(table)):
            audio = read_audio(table.file[row])
            if long.frames < 600 * 16000:
                soundfile.write(
                    folder / "MP3 at 44.1 kHz" / f"{row}.mp3", soxr.resample(audio, 16000, 44100), 44100
                )
                for second in range(len(audio) // 16000):
                    soundfile.write(
                        folder / "one-second clips" / f"{row}-{second}.wav",
                        audio[16000 * second :][:16000],
                        16000,
                    )
            long.write(audio[: 3600 * 16000 - long.frames])


def streaming_speed(model_file: str) -> None:
    import torch

    from cpc_speech.model import load_model

    torch.set_num_threads(1)
    stream, chunks = load_model(model_file).stream(), np.random.default_rng(0).normal(0, 0.1, (300, 1600))
    began = time.perf_counter()
    for chunk in chunks:
        stream.push(chunk)
    print(f"{30 / (time.perf_counter() - began):.0f}x real time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=os.path.abspath)
    parser.add_argument("phones", type=os.path.abspath)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        logs, source = Path(scratch, "logs"), [f"corpus={options.corpus}", f"log_dir={scratch}/logs"]
        for number, recipe in enumerate(RECIPES, 1):
            began = datetime.now(UTC).replace(tzinfo=None)
            cpc("train", *recipe_words(recipe), *source, "max_steps=2")
            first = (step_times(newest_run(logs))[1] - began).total_seconds()
            call = f"from benchmarks.commands import *; streaming_speed('{logs}/{number}')"
            pace = measure(sys.executable, "-c", call).output.strip()
            print(f"{recipe}: first step done after {first:.1f} s; streams at {pace}", flush=True)
        for words in (["--help"], ["print_config"], ["runs", "with", source[1]], ["with", "max_step=1"]):
            seconds = median(
                measure(sys.executable, "main.py", *words, check=False).seconds for _ in range(5)
            )
            print(f"{' '.join(words[:2])}: {seconds:.2f} s")

        def show(name: str, command: str, *words: str, hours: float = 0) -> None:
            done = cpc(command, *source, "checkpoint=1", *words)
            pace = f", {3600 * hours / done.seconds:.0f}x real time" if hours else ""
            print(f"{name}: {done.seconds:.1f} s, {done.peak_mb:.0f} MB{pace}", flush=True)

        for command in ("inspect", "probe", "abx", "units"):
            show(command, command, f"phones={options.phones}", f"out={scratch}/units")
        show("export", "export", f"out={scratch}/model.onnx")

        table = load_corpus(options.corpus, None, DataSettings()).table
        Path(scratch, "tenth.txt").write_text("\n".join(table.file[::10]))
        show(
            "probe, a tenth of the corpus", "probe", f"corpus={scratch}/tenth.txt", f"phones={options.phones}"
        )
        variants = Path(tempfile.mkdtemp(dir=scratch))
        make_variants(options.corpus, variants)
        for corpus in (Path(options.corpus), Path(scratch, "tenth.txt"), *sorted(variants.iterdir())):
            hours = load_corpus(str(corpus), None, DataSettings()).table.hours
            with tempfile.TemporaryDirectory() as out:
                show(
                    f"extract, {corpus.name} ({hours:.2f} h)",
                    "extract",
                    f"corpus={corpus}",
                    f"out={out}",
                    hours=hours,
                )
            cpc("train", *source, f"corpus={corpus}", "max_steps=160", "validation.figures=false")
            times = step_times(newest_run(logs))
            print(
                f"train, {corpus.name}: {1000 * (times[160] - times[20]).total_seconds() / 140:.1f} ms a step"
            )


if __name__ == "__main__":
    main()
