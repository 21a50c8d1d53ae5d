"""ABX items: triphones, from a ZeroSpeech item file or from alignments."""

import math
from pathlib import Path
from typing import NamedTuple

from cpc_speech.data.entry import parse_time
from cpc_speech.data.files import read_fields
from cpc_speech.data.phones import Alignments
from cpc_speech.data.table import Table
from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import FRAME, FRAMES_PER_SECOND

SILENCES = {"sil", "sp", "spn", "nsn", "pau", "h#", "epi", "<eps>"}


class Item(NamedTuple):
    row: int
    first: int  # frame
    end: int
    phone: str
    context: tuple[str, str]
    speaker: str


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
