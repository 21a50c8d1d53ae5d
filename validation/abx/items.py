"""ABX items: triphones, from a ZeroSpeech item file or from alignments."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cpc_speech.data.entry import parse_time
from cpc_speech.data.phones import SILENCES, Alignments
from cpc_speech.data.sources.formats.records import read_records
from cpc_speech.data.table import Table
from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import FRAME, FRAMES_PER_SECOND

STANDARD_ORDER = ("file", "onset", "offset", "phone", "prev-phone", "next-phone", "speaker")
COLUMNS = {
    "file": "file id utterance uttid utt",
    "onset": "onset start begin",
    "offset": "offset end stop",
    "phone": "phone phoneme",
    "prev-phone": "prevphone previousphone prev previous left leftphone",
    "next-phone": "nextphone next right rightphone",
    "context": "context",  # both neighbours in one column, as in ZeroSpeech 2015
    "speaker": "speaker talker spk speakerid",
}


class Item(NamedTuple):
    row: int
    first: int  # frame
    end: int
    phone: str
    context: tuple[str, str]
    speaker: str


def read_items(path: Path, table: Table) -> list[Item]:
    """An item takes the frames whose centres lie within it."""
    row_of_id = {name: row for row, name in enumerate(table.id)}
    frames = (table.length // FRAME).tolist()
    items = []
    for place, record in _records(path):
        name = record["file"]
        if name not in row_of_id:
            raise InputError(f"{place}: {name} is not in the corpus, whose ids are like {table.id[0]}")
        row = row_of_id[name]
        onset = _frame_centred_at(parse_time(record["onset"], place))
        offset = _frame_centred_at(parse_time(record["offset"], place))
        if onset > frames[row] + 1:
            raise InputError(f"{place}: the item starts after the end of {name}")
        first = math.ceil(onset)
        end = min(math.floor(offset) + 1, frames[row])
        if "prev-phone" in record:
            context = record["prev-phone"], record["next-phone"]
        else:
            context = record["context"], ""
        if first < end:
            items.append(Item(row, first, end, record["phone"], context, record["speaker"]))
    return items


def _frame_centred_at(seconds: float) -> float:
    return round(seconds * FRAMES_PER_SECOND - 0.5, 6)


def _records(path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    header, records = read_records(path, COLUMNS)
    if header:
        has_one_context = "context" in header.position and "prev-phone" not in header.position
        context = ["context"] if has_one_context else ["prev-phone", "next-phone"]
        header.require(path, "file", "onset", "offset", "phone", *context, "speaker")
    for place, fields in records:
        if header:
            yield place, header.by_role(fields, place)
        elif len(fields) == len(STANDARD_ORDER):
            yield place, dict(zip(STANDARD_ORDER, fields, strict=True))
        else:
            raise InputError(f"{place}: expected `file onset offset phone previous next speaker`")


def make_items(phones: Alignments, table: Table) -> list[Item]:
    """Every three phones in a row with no silence among them."""
    frames = (table.length // FRAME).tolist()
    items = []
    for row, name in enumerate(table.id):
        segments = phones.segments[name].tolist() if name in phones.segments else []
        for triphone in zip(segments, segments[1:], segments[2:], strict=False):
            before, phone, after = (phones.names[number] for _, _, number in triphone)
            first = triphone[0][0]
            end = min(triphone[2][1], frames[row])
            if first < end and not any(label.lower() in SILENCES for label in (before, phone, after)):
                items.append(Item(row, first, end, phone, (before, after), table.speaker[row]))
    return items
