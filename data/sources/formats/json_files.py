"""JSON manifests: an object per line, a list of objects, or an object of them by id."""

import json
from array import array
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from cpc_speech.configs.data import DataSettings
from cpc_speech.data.sources.columns import find_columns, interpret
from cpc_speech.data.sources.formats import lhotse
from cpc_speech.data.sources.listing import Listing, columns_of_records
from cpc_speech.data.system.files import read_lines
from cpc_speech.model.errors import InputError

# Numbers stay as they are written, since they may be names.
DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
Record = dict[str, Any]


def _is_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _entries(document: Any) -> list[Any]:
    """The utterances of a file that is one JSON document."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        return [document]
    is_by_id = (
        document and "id" not in document and all(isinstance(value, dict) for value in document.values())
    )
    if is_by_id:
        return [{"id": name} | record for name, record in document.items()]
    lists = [value for value in document.values() if _is_records(value)]
    is_wrapper = len(lists) == 1 and not find_columns(document).keys() & {"file", "id"}
    return lists[0] if is_wrapper else [document]


def _is_json_lines(path: Path) -> bool:
    first_two = list(islice(filter(str.strip, read_lines(path)), 2))
    if len(first_two) < 2:
        return False
    try:
        DECODER.decode(first_two[0])
    except ValueError:
        return False
    return True


def _read_json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            try:
                yield number, DECODER.decode(line)
            except ValueError:
                raise InputError(f"{path}, line {number}: expected one JSON object per line") from None


def _read_document(path: Path) -> Iterator[tuple[int, Any]]:
    text = "".join(read_lines(path))
    try:
        document = DECODER.decode(text) if text.strip() else []
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not JSON ({error.msg})") from None
    for number, entry in enumerate(_entries(document), 1):
        yield -number, entry


def read_records(path: Path) -> Iterator[tuple[int, Record]]:
    """Each object and its position: its line, or in a single document the negative of its number."""
    try:
        for position, record in _read_json_lines(path) if _is_json_lines(path) else _read_document(path):
            if not isinstance(record, dict):
                raise InputError(f"{_place(path, position)}: expected a JSON object")
            yield position, record
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None


def _place(path: Path, position: int) -> str:
    return f"{path}, line {position}" if position > 0 else f"{path}, entry {-position}"


def _flat(record: Record) -> dict[str, str]:
    """Fields of an inner object are brought out, as in `"wav": {"file": ..., "start": ...}`."""
    flat: dict[str, str] = {}
    for name, value in record.items():
        if isinstance(value, str):
            flat[name] = value.strip()
        elif isinstance(value, dict):
            is_audio = "file" in find_columns([name])
            for inner, text in _flat(value).items():
                if not is_audio:
                    flat.setdefault(f"{name}.{inner}", text)
                elif "file" in find_columns([inner]):
                    flat.setdefault(name, text)
                else:
                    flat.setdefault(inner, text)
        elif isinstance(value, list) and all(isinstance(item, str) for item in value):
            flat[name] = ",".join(value)
        elif value is not None:
            flat[name] = json.dumps(value, ensure_ascii=False)
    return flat


def _segments(record: Record) -> list[Record]:
    """A recording that lists its segments, as GigaSpeech's do, stands for those."""
    for name in ("segments", "utterances", "turns"):
        if _is_records(record.get(name)):
            shared = {key: value for key, value in record.items() if key not in (name, "id", "duration")}
            return [shared | segment for segment in record[name]]
    return [record]


def read_json(path: Path, settings: DataSettings) -> Listing:
    positions = array("q")
    _, first = next(read_records(path), (0, {}))
    read_lhotse = lhotse.reader(first, path, lambda other: (record for _, record in read_records(other)))

    def rows() -> Iterator[dict[str, str]]:
        for position, record in read_records(path):
            utterances = read_lhotse(record, _place(path, position)) if read_lhotse else _segments(record)
            for utterance in utterances:
                positions.append(position)
                yield _flat(utterance)

    columns = columns_of_records(rows())
    is_nemo = "audio_filepath" in columns
    # NeMo's speaker tasks call the speaker `label`, and write "infer" where they know none.
    labels_speakers = is_nemo and "label" in columns and (columns["label"] != "infer").any()
    speaker_fallback = "label" if labels_speakers else ""
    listing = interpret(columns, path, lambda row: _place(path, positions[row]), settings, speaker_fallback)

    # Both toolkits count channels from 0 and time in seconds.
    if read_lhotse or (is_nemo and "channel_selector" in columns):
        listing.first_channel = 0
    if listing.times and (read_lhotse or (is_nemo and listing.times.names.startswith("`offset`"))):
        listing.times.unit = listing.times.unit or "seconds"
    return listing
