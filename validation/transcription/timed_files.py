"""Words and symbols with times, as CTM files and Praat TextGrids. Each says that a model made it."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from praatio import textgrid

from cpc_speech.data.sources.formats.textgrids import SILENCE
from cpc_speech.data.system.files import atomic
from cpc_speech.data.table import Table
from cpc_speech.model.settings import SAMPLE_RATE
from cpc_speech.validation.transcription.times import Span, Timed

NOTE = "model-labelled by cpc-speech"
WORDS = "words.ctm"
SYMBOLS = "symbols.ctm"


def write_ctm(path: Path, table: Table, spans: dict[int, list[Span]]) -> None:
    """By row of the table. Each line is `id channel start duration text confidence`."""
    with atomic(path) as file:
        file.write(f";; {NOTE}\n".encode())
        for row, own in spans.items():
            for start, end, text, confidence in own:
                file.write(
                    f"{table.id[row]} 1 {start:.2f} {end - start:.2f} {text} {confidence:.3f}\n".encode()
                )


def with_pauses(symbols: list[Span], duration: float) -> list[Span]:
    """As alignments of phones have them, so that no triphone spans a pause."""
    filled = []
    previous_end = 0.0
    for symbol in symbols:
        if symbol.start > previous_end:
            filled.append(Span(previous_end, symbol.start, SILENCE, 1))
        filled.append(symbol)
        previous_end = symbol.end
    if round(duration, 2) > previous_end:
        filled.append(Span(previous_end, round(duration, 2), SILENCE, 1))
    return filled


def write_textgrids(folder: Path, table: Table, timed: dict[int, Timed]) -> None:
    """One for each audio file, in folders like the audio's."""
    rows_of_file = defaultdict(list)
    for row in timed:
        rows_of_file[Path(table.file[row])].append(row)
    root = os.path.commonpath([file.parent for file in rows_of_file]) if rows_of_file else ""
    written = set()
    for file, rows in rows_of_file.items():
        path = folder / file.relative_to(root).with_suffix(".TextGrid")
        if path in written:  # of a file that differs only in its format
            path = path.with_name(f"{file.name}.TextGrid")
        written.add(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(f".{path.name}")
        _textgrid(table, rows, timed).save(str(unfinished), "long_textgrid", includeBlankSpaces=True)
        unfinished.replace(path)


def _textgrid(table: Table, rows: list[int], timed: dict[int, Timed]) -> textgrid.Textgrid:
    duration = table.end[rows].max() / SAMPLE_RATE
    grid = textgrid.Textgrid(0, duration)
    for prefix, own_rows in _tracks(table, rows):
        words, symbols = [], []
        for row in own_rows:
            words += _within_file(timed[row].words, table, row)
            symbols += _within_file(timed[row].symbols, table, row)
        grid.addTier(textgrid.IntervalTier(f"{prefix}words", words, 0, duration))
        grid.addTier(textgrid.IntervalTier(f"{prefix}phones", symbols, 0, duration))
    grid.addTier(textgrid.IntervalTier("note", [(0, duration, NOTE)], 0, duration))
    return grid


def _within_file(spans: list[Span], table: Table, row: int) -> list[tuple[float, float, str]]:
    first = table.start[row] / SAMPLE_RATE
    last = table.end[row] / SAMPLE_RATE
    shifted = [(first + span.start, min(first + span.end, last), span.text) for span in spans]
    return [(start, end, text) for start, end, text in shifted if start < end]


def _tracks(table: Table, rows: list[int]) -> Iterator[tuple[str, list[int]]]:
    """Utterances that can share a tier, with the start of its name: each speaker's that do not overlap."""
    tracks: dict[str, list[list[int]]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: table.start[row]):
        own = tracks[table.speaker[row]]
        free = [track for track in own if table.end[track[-1]] <= table.start[row]]
        if free:
            free[0].append(row)
        else:
            own.append([row])
    for speaker, own in tracks.items():
        for number, track in enumerate(own, 1):
            name = speaker if len(tracks) > 1 else ""
            name = f"{name} ({number})".strip() if number > 1 else name
            yield f"{name} - " if name else "", track
