"""`align` beside another aligner's word times, and the memory of `predict` and `align` on an hour."""

import argparse
import os
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.common import cpc
from cpc_speech.data.corpus import load_corpus
from cpc_speech.model.settings import SAMPLE_RATE


def word_starts(ctm: Path) -> dict[str, list[float]]:
    starts = defaultdict(list)
    for line in ctm.read_text().splitlines():
        if not line.startswith(";;"):
            utterance, _, start, *_ = line.split()
            starts[utterance].append(float(start))
    return starts


def report(name: str, ours: list[float], theirs: list[float]) -> None:
    errors = 1000 * (np.array(ours) - theirs)
    middle, high = np.percentile(np.abs(errors), [50, 90])
    print(f"{name}: {len(errors):,} word starts, median error {middle:.0f} ms, 90% within {high:.0f} ms")
    print(f"  later than the reference by a median of {np.median(errors):.0f} ms")


def write_an_hour(corpus: str, reference: dict[str, list[float]], folder: Path) -> list[float]:
    """Join utterances into one recording with one transcript. Returns the reference's word starts in it."""
    table = load_corpus(corpus).table
    table = table[[name in reference for name in table.id]]
    table = table[: np.searchsorted(table.length.cumsum(), 3600 * SAMPLE_RATE) + 1]
    with soundfile.SoundFile(folder / "hour.wav", "w", SAMPLE_RATE, 1) as recording:
        for row in range(len(table)):
            recording.write(table.read(row))
    (folder / "hour.tsv").write_text(f"path\ttext\nhour.wav\t{' '.join(table.labels('text'))}\n")
    offsets = (table.length.cumsum() - table.length) / SAMPLE_RATE
    return [
        offset + start for name, offset in zip(table.id, offsets, strict=True) for start in reference[name]
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=os.path.abspath, help="with transcripts")
    parser.add_argument("words", type=Path, help="a CTM file of the same words, from another aligner")
    parser.add_argument("run", type=os.path.abspath, help="of finetune")
    options = parser.parse_args()
    reference = word_starts(options.words)
    model = f"checkpoint={options.run}"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        cpc("align", model, f"corpus={options.corpus}", f"out={folder / 'utterances'}")
        ours = word_starts(folder / "utterances" / "words.ctm")
        report("utterances", *([x for name in reference for x in each[name]] for each in (ours, reference)))

        expected = write_an_hour(options.corpus, reference, folder)
        for command in ("predict", "align"):
            done = cpc(command, model, f"corpus={folder / 'hour.tsv'}", f"out={folder / command}")
            print(f"{command} on an hour: {done.seconds:.0f} s, {done.peak_mb:.0f} MB")
        report("the hour", word_starts(folder / "align" / "words.ctm")["hour"], expected)


if __name__ == "__main__":
    main()
