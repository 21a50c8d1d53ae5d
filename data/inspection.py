"""What a corpus holds, with every sample of it read."""

import csv
import io
import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from cpc_speech.configs.data import DataSettings
from cpc_speech.data.corpus import describe_end_missing, read_corpus
from cpc_speech.data.decoded import Access
from cpc_speech.data.sources.opening import count_suffixes
from cpc_speech.data.system.files import atomic, write_atomically
from cpc_speech.data.system.locks import check_writable
from cpc_speech.data.system.parallel import cores, read_ahead
from cpc_speech.data.table import Table
from cpc_speech.model.audio import MIXED, AudioError
from cpc_speech.model.settings import SAMPLE_RATE

PIECE = 60 * SAMPLE_RATE
PERCENTILES = {"shortest": 0, "5%": 5, "median": 50, "95%": 95, "longest": 100}
ROWS_PER_BLOCK = 4096


@dataclass(frozen=True)
class Inspection:
    table: Table  # the utterances that are usable throughout
    problems: dict[str, str]
    files: int
    passed_over: Counter[str]
    end_missing: list[str]  # files that are used although they lack their very end

    def summary(self) -> dict[str, float]:
        return {
            "utterances": len(self.table),
            "speakers": len(self.table.speakers),
            "seconds": int(self.table.length.sum()) / SAMPLE_RATE,
            "bad_files": len(self.problems),
        }

    def report(self) -> list[str]:
        table = self.table
        lines = []
        if len(table):
            rates = zip(*np.unique(table.rate, return_counts=True), strict=True)
            spread = {name: np.percentile(table.length, at) / SAMPLE_RATE for name, at in PERCENTILES.items()}
            lines += [
                f"Corpus: {table.describe()}",
                f"Speakers: {table.describe_speakers()}",
                f"Files: {self.files:,}",
                "Rates: " + ", ".join(f"{rate} Hz ({count:,})" for rate, count in rates),
                "Durations: " + ", ".join(f"{name} {seconds:.2f} s" for name, seconds in spread.items()),
            ]
            if table.label_names:
                lines.append(f"Labels: {', '.join(table.label_names)}")
        if self.passed_over:
            lines.append(f"Passed over: {count_suffixes(self.passed_over)}")
        if self.end_missing:
            lines.append(describe_end_missing(self.end_missing))
        lines += [f"Problem: {file}: {reason}" for file, reason in self.problems.items()]
        return [*lines, f"Problem files: {len(self.problems)}"]

    def write(self, out: Path) -> None:
        out.mkdir(parents=True, exist_ok=True)
        with atomic(out / "utterances.tsv") as file:
            for at in range(0, max(1, len(self.table)), ROWS_PER_BLOCK):
                file.write(_as_tsv(self.table[at : at + ROWS_PER_BLOCK], header=at == 0).encode())
        write_atomically(out / "summary.json", json.dumps(self.summary(), indent=2).encode())


def _as_cell(text: str) -> str:
    """On one line, and not run as a formula by a spreadsheet."""
    text = " ".join(text.replace("\t", " ").replace("\0", " ").splitlines())
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _as_tsv(table: Table, header: bool) -> str:
    columns = {
        "id": table.id,
        "path": table.file,
        "start": table.start / SAMPLE_RATE,
        "end": table.end / SAMPLE_RATE,
        "channel": np.where(table.channel == MIXED, "", table.channel.astype(str)),
        "speaker": table.speaker,
        "recording": table.recording,
    }
    columns |= {name: table.labels(name) for name in table.label_names if name not in columns}
    rows = zip(*(values.tolist() for values in columns.values()), strict=True)
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t", lineterminator="\n")
    if header:
        writer.writerow(_as_cell(name) for name in columns)
    writer.writerows([_as_cell(str(cell)) for cell in row] for row in rows)
    return text.getvalue()


def _find_damage(table: Table) -> dict[str, str]:
    """Read every sample, since headers do not show damage further in. Returns each bad file's fault."""

    def fault(row: int) -> str | None:
        try:
            for offset in range(0, table.end[row] - table.start[row], PIECE):
                table.read(row, offset, PIECE)
        except AudioError as error:
            return error.reason
        return None

    # Without the cache, the scan has just shown that a compressed file decodes.
    rows = np.flatnonzero((table.access == Access.EXACT) | bool(table.cache)).tolist()
    faults = read_ahead(fault, rows, cores())
    progress = tqdm(faults, "Checking", len(rows), unit="utterance", delay=1, disable=None, leave=False)
    return {table.file[row]: reason for row, reason in zip(rows, progress, strict=True) if reason}


def inspect_corpus(
    sources: str | list[str] | None, audio_root: str | None, settings: DataSettings, out: Path | None = None
) -> Inspection:
    """With `out`, also write summary.json and utterances.tsv there."""
    if out:
        check_writable(out, "out")
    contents = read_corpus(sources, audio_root, settings)
    table = contents.table
    damaged = _find_damage(table)
    if damaged:
        table = table[np.array([file not in damaged for file in table.file])]
    inspection = Inspection(
        table, contents.problems | damaged, contents.files, contents.passed_over, contents.end_missing
    )
    if out:
        inspection.write(out)
    return inspection
