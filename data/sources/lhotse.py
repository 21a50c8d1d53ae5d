"""lhotse's cuts, recordings and supervisions, as the rows of a plain manifest."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from cpc_speech.data.sources.columns import TIME, find_columns, plain
from cpc_speech.data.sources.kaldi import file_of
from cpc_speech.model.errors import InputError

Record = dict[str, Any]
Reader = Callable[[Record, str], list[Record]]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _audio(recording: Record, channels: list[str], place: str) -> Record:
    """The file that holds these channels, and the place in it of a single one."""
    for transform in recording.get("transforms") or []:
        if transform["name"] != "Resample":
            raise InputError(
                f"{place}: the transform {transform['name']} is not applied. List the original audio"
            )
    holding = [source for source in recording["sources"] if set(channels) <= set(source["channels"])]
    if not holding or (not channels and len(holding) > 1):
        raise InputError(f"{place}: no one file holds its `channel`s. Give each utterance one channel")
    source = holding[0]
    if source["type"] not in ("file", "command"):
        raise InputError(
            f"{place}: a source of type {source['type']!r} is not read. Write the audio to files"
        )
    file, channel = (
        file_of(source["source"] + " |", place) if source["type"] == "command" else (source["source"], "")
    )
    if 1 < len(channels) < len(source["channels"]):
        raise InputError(f"{place}: `channel` must be one channel of {file}, or all of them")
    if len(channels) == 1:
        channel = channel or str(source["channels"].index(channels[0]))
    return {"path": file, "channel": channel, "recording": recording["id"]}


def _rows(cut: Record, place: str) -> list[Record]:
    """A row for each supervision, or for the cut if it has none."""
    if "recording" not in cut:
        raise InputError(f"{place}: a {cut.get('type', 'cut')} without one `recording` is not read")
    first = float(cut.get("start", 0))
    last = first + float(cut.get("duration", "inf"))
    turns, rows = cut.get("supervisions") or [{}], []
    for turn in turns:
        start = first + float(turn.get("start", 0))
        end = min(last, start + float(turn.get("duration", "inf")))
        others = (cut.get("custom") or {}) | (turn.get("custom") or {}) | turn
        row = {f"custom_{n}" if n not in turn and _has_role(n) else n: value for n, value in others.items()}
        for name in ("recording_id", "duration", "custom", "alignment"):
            row.pop(name, None)
        row |= _audio(cut["recording"], _listed(turn.get("channel", cut.get("channel"))), place)
        row["id"] = cut["id"] if "id" in cut and len(turns) == 1 else turn["id"]
        rows.append(row | {"start": str(max(first, start)), "end": str(end) if end < float("inf") else ""})
    return rows


def _has_role(name: str) -> bool:
    """A custom field must not pass for one of lhotse's own."""
    return bool(find_columns([name]).keys() - {"speaker", "text"} or TIME.fullmatch(plain(name)))


def reader(first: Record, path: Path, read: Callable[[Path], Iterable[Record]]) -> Reader | None:
    """What turns the records of `path` into rows, or None if its `first` is not one of lhotse's."""
    recordings: dict[str, Record] = {}
    turns: dict[str, list[Record]] = defaultdict(list)

    def beside(own: str, other: str) -> list[Record]:
        sibling = path.with_name(path.name.replace(own, other))
        return list(read(sibling)) if sibling != path and sibling.exists() else []

    is_cut = str(first.get("type")).endswith("Cut") or isinstance(first.get("recording"), dict)
    is_recording = "sources" in first and "sampling_rate" in first
    if is_recording:
        for turn in beside("recordings", "supervisions"):
            turns[str(turn.get("recording_id"))].append(turn)
    elif not is_cut:
        if "recording_id" not in first or "start" not in first or "file" in find_columns(first):
            return None
        recordings = {str(record.get("id")): record for record in beside("supervisions", "recordings")}

    def rows(record: Record, place: str) -> list[Record]:
        try:
            if is_cut:
                return _rows(record, place)
            if is_recording:
                own = {"supervisions": turns[record["id"]]} if record["id"] in turns else {"id": record["id"]}
                return _rows({"recording": record} | own, place)
            if record["recording_id"] not in recordings:
                raise InputError(
                    f"{place}: recording {record['recording_id']!r} is not in a file beside it "
                    "with `recordings` in place of `supervisions` in its name"
                )
            return _rows({"recording": recordings[record["recording_id"]], "supervisions": [record]}, place)
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{place}: not as lhotse writes it ({error!r})") from None

    return rows
