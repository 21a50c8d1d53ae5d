"""JSON manifests: an object per line, a list of objects, or an object of them by id."""

import json
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cpc_speech.configs.data import DataSettings
from cpc_speech.data.files import read_lines
from cpc_speech.data.sources import lhotse
from cpc_speech.data.sources.columns import find_columns, interpret
from cpc_speech.data.sources.listing import Listing, columns_of_records
from cpc_speech.model.errors import InputError

# Numbers stay as they are written, since they may be names.
DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
Record = dict[str, Any]


def _is_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _unpacked(document: Any) -> list[Any]:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if document and "id" not in document and all(isinstance(value, dict) for value in document.values()):
        return [{"id": name} | record for name, record in document.items()]
    lists = [value for value in document.values() if _is_records(value)]
    is_wrapper = len(lists) == 1 and not find_columns(document).keys() & {"file", "id"}
    return lists[0] if is_wrapper else [document]


def read_records(path: Path) -> Iterator[tuple[int, Record]]:
    """Each object and its line. In a file that is one document, the negative of its number instead."""
    lines = ((number, line) for number, line in enumerate(read_lines(path), 1) if line.strip())
    number, line = next(lines, (0, "[]"))
    try:
        try:
            first = DECODER.decode(line)
            following = next(lines, None)
        except ValueError:
            number = 0
            first, following = DECODER.decode("".join(read_lines(path))), None
        if following is None:
            records: Iterator[tuple[int, Any]] = ((-at, r) for at, r in enumerate(_unpacked(first), 1))
        else:
            records = _by_line([(number, line), following], lines, path)
        for number, record in records:
            if not isinstance(record, dict):
                raise InputError(f"{_place(path, number)}: expected a JSON object")
            yield number, record
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not JSON ({error.msg})") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None


def _by_line(
    head: list[tuple[int, str]], rest: Iterator[tuple[int, str]], path: Path
) -> Iterator[tuple[int, Any]]:
    for lines in (head, rest):
        for number, line in lines:
            try:
                yield number, DECODER.decode(line)
            except ValueError:
                raise InputError(f"{path}, line {number}: expected one JSON object per line") from None


def _place(path: Path, number: int) -> str:
    return f"{path}, line {number}" if number > 0 else f"{path}, entry {-number}"


def _flat(record: Record) -> dict[str, str]:
    """Fields of an inner object are brought out, as in `"wav": {"file": ..., "start": ...}`."""
    flat: dict[str, str] = {}
    for name, value in record.items():
        if isinstance(value, str):
            flat[name] = value.strip()
        elif isinstance(value, dict):
            is_audio = "file" in find_columns([name])
            for inner, text in _flat(value).items():
                is_path = is_audio and "file" in find_columns([inner])
                flat.setdefault(name if is_path else inner if is_audio else f"{name}.{inner}", text)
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
    numbers = array("q")
    _, first = next(read_records(path), (0, {}))
    utterances = lhotse.reader(first, path, lambda other: (r for _, r in read_records(other)))

    def rows() -> Iterator[dict[str, str]]:
        for number, record in read_records(path):
            for row in utterances(record, _place(path, number)) if utterances else _segments(record):
                numbers.append(number)
                yield _flat(row)

    columns = columns_of_records(rows())
    is_nemo = "audio_filepath" in columns
    # NeMo's speaker tasks call the speaker `label`, and write "infer" where they know none.
    fallback = "label" if is_nemo and "label" in columns and (columns["label"] != "infer").any() else ""
    listing = interpret(columns, path, lambda row: _place(path, numbers[row]), settings, fallback)
    if utterances or is_nemo:
        listing.first_channel = 0 if utterances or "channel_selector" in columns else None
        if listing.times and (utterances or listing.times.names.startswith("`offset`")):
            listing.times.unit = listing.times.unit or "seconds"
    return listing
