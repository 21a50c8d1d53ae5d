"""ABX discrimination of triphones, as in ZeroSpeech and Libri-light.

A and X share their central phone and B has another, all in one context. The error is how often
X is nearer to B. A and B have one speaker; X has the same (within) or another (across).
"""

import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from cpc_speech.configs.schema import AbxSettings
from cpc_speech.data.corpus import Corpus
from cpc_speech.data.entry import parse_time
from cpc_speech.data.files import read_fields
from cpc_speech.data.phones import Alignments
from cpc_speech.data.table import Table
from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import FRAME, FRAMES_PER_SECOND
from cpc_speech.validation.dtw import dtw_distances
from cpc_speech.validation.sources import FeatureSource, pick_frames

SILENCES = {"sil", "sp", "spn", "nsn", "pau", "h#", "epi", "<eps>"}


class Item(NamedTuple):
    row: int
    first: int  # frame
    end: int
    phone: str
    context: tuple[str, str]
    speaker: str


class Cell(NamedTuple):
    """Items (by number) that are compared with one another."""

    phones: tuple[str, str]
    speaker: str
    a: list[int]
    b: list[int]
    x: list[int]


def read_items(path: Path, table: Table) -> list[Item]:
    """An item takes the frames whose centres lie within it."""
    rows, frames, items = {name: row for row, name in enumerate(table.id)}, table.length // FRAME, []
    for place, fields in read_fields(path):
        if fields[0].startswith("#"):
            continue
        if len(fields) != 7:
            raise InputError(f"{place}: expected `file onset offset phone previous next speaker`")
        name, onset, offset, phone, before, after, speaker = fields
        if name not in rows:
            raise InputError(f"{place}: {name} is not in the corpus, whose ids are like {table.id[0]}")
        start, stop = (
            round(parse_time(time, place) * FRAMES_PER_SECOND - 0.5, 6) for time in (onset, offset)
        )
        if start > frames[rows[name]] + 1:
            raise InputError(f"{place}: the item starts after the end of {name}")
        end = min(math.floor(stop) + 1, int(frames[rows[name]]))
        items.append(Item(rows[name], math.ceil(start), end, phone, (before, after), speaker))
    return [item for item in items if item.first < item.end]


def make_items(phones: Alignments, table: Table) -> list[Item]:
    """Every three phones in a row with no silence among them."""
    items = []
    for row, (name, speaker, frames) in enumerate(
        zip(table.id, table.speaker, table.length // FRAME, strict=True)
    ):
        segments = phones.segments[name].tolist() if name in phones.segments else []
        for triphone in zip(segments, segments[1:], segments[2:], strict=False):
            before, phone, after = labels = [phones.names[number] for _, _, number in triphone]
            first, end = triphone[0][0], min(triphone[2][1], int(frames))
            if first < end and not any(label.lower() in SILENCES for label in labels):
                items.append(Item(row, first, end, phone, (before, after), speaker))
    return items


def make_cells(items: list[Item], settings: AbxSettings, seed: int) -> dict[str, list[Cell]]:
    random = np.random.default_rng(seed)

    def at_most(limit: int | None, things: list) -> list:
        if not limit or len(things) <= limit:
            return things
        return [things[at] for at in random.choice(len(things), limit, replace=False)]

    by_context: dict = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for number, item in enumerate(items):
        by_context[item.context][item.speaker][item.phone].append(number)
    cells = defaultdict(list)
    for by_speaker in by_context.values():
        for by_phone in by_speaker.values():
            by_phone.update({phone: at_most(settings.max_group, group) for phone, group in by_phone.items()})
        for speaker, by_phone in by_speaker.items():
            others = {
                phone: at_most(
                    settings.max_x_speakers,
                    [o[phone] for o in by_speaker.values() if phone in o and o is not by_phone],
                )
                for phone in by_phone
            }
            for phones in permutations(by_phone, 2):
                a, b = (by_phone[phone] for phone in phones)
                if len(a) > 1:
                    cells["within"].append(Cell(phones, speaker, a, b, a))
                cells["across"] += [Cell(phones, speaker, a, b, x) for x in others[phones[0]]]
    return {condition: found for condition, found in cells.items() if found}


def _item_frames(
    source: FeatureSource, corpus: Corpus, items: list[Item], used: np.ndarray
) -> tuple[torch.Tensor, np.ndarray]:
    """The unit-length frames that the used items cover, on disk, and where each item starts in them."""
    covered: dict[int, set[int]] = defaultdict(set)
    for number in used:
        covered[items[number].row].update(range(items[number].first, items[number].end))
    rows = sorted(covered)
    wanted = [np.array(sorted(covered.pop(row))) for row in rows]
    offsets = np.cumsum([0, *map(len, wanted)])
    with tempfile.TemporaryFile() as scratch:
        frames = np.memmap(scratch, np.float32, "w+", shape=(offsets[-1], source.dim))
    frames[:, 0] = np.nan  # stays so in utterances that cannot be read
    for at, (picked, _, _) in source.map(
        lambda at, blocks: pick_frames(blocks, wanted[at]), corpus.table[rows], corpus.bad_files
    ):
        frames[offsets[at] : offsets[at + 1]] = picked / (
            np.linalg.norm(picked, axis=1, keepdims=True) + 1e-12
        )
    starts = np.zeros(len(items), np.int64)
    for number, at in zip(used, np.searchsorted(rows, [items[number].row for number in used]), strict=True):
        starts[number] = offsets[at] + np.searchsorted(wanted[at], items[number].first)
    return torch.from_numpy(frames), starts


def _cell_errors(cells: list[Cell], distance: dict[tuple[int, int], float]) -> Iterator[tuple[Cell, float]]:
    for cell in cells:
        gaps = [distance[x, a] - distance[x, b] for x in cell.x for a in cell.a if a != x for b in cell.b]
        if errors := [(gap > 0) + (gap == 0) / 2 for gap in gaps if not math.isnan(gap)]:
            yield cell, sum(errors) / len(errors)


def abx_errors(
    source: FeatureSource, corpus: Corpus, items: list[Item], cells: dict[str, list[Cell]]
) -> dict[str, float]:
    """Each condition's error, averaged over contexts, then speakers, then pairs of phones."""
    needed = {(x, n) for found in cells.values() for c in found for x in c.x for n in c.a + c.b if n != x}
    pairs = np.array(sorted(needed))
    frames, starts = _item_frames(source, corpus, items, np.unique(pairs))
    lengths = np.array([item.end - item.first for item in items])
    distances = dtw_distances(frames, starts, lengths, pairs)
    distance = dict(zip(map(tuple, pairs.tolist()), distances.tolist(), strict=True))

    results = {}
    for condition, found in cells.items():
        errors: dict = defaultdict(lambda: defaultdict(list))
        for cell, error in _cell_errors(found, distance):
            errors[cell.phones][cell.speaker].append(error)
        by_phones = [
            np.mean([np.mean(cells) for cells in by_speaker.values()]) for by_speaker in errors.values()
        ]
        results[condition] = float(np.mean(by_phones))
    return results


class Abx:
    """The triples of one corpus, on which any number of sources can be scored."""

    def __init__(
        self, corpus: Corpus, phones: Alignments | None, settings: AbxSettings | None = None, seed: int = 0
    ) -> None:
        self.corpus, settings = corpus, settings or AbxSettings()
        if settings.items:
            self.items = read_items(Path(settings.items), corpus.table)
        elif phones:
            self.items = make_items(phones, corpus.table)
        else:
            raise InputError("abx needs phones=<alignments> or abx.items=<ZeroSpeech .item file>")
        self.cells = make_cells(self.items, settings, seed)
        if not self.cells:
            raise InputError(
                f"the {len(self.items)} items give no ABX triple: no speaker has two phones in one context"
            )

    def errors(self, source: FeatureSource) -> dict[str, float]:
        return abx_errors(source, self.corpus, self.items, self.cells)
