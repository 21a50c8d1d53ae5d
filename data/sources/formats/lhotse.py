"""lhotse's cuts, recordings and supervisions, as the rows of a plain manifest."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from cpc_speech.data.sources.columns import find_columns
from cpc_speech.data.sources.formats.wav_scp import read_entry
from cpc_speech.data.sources.times import is_time_name
from cpc_speech.model.errors import InputError

Record = dict[str, Any]
Reader = Callable[[Record, str], list[Record]]


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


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
    if source["type"] == "command":
        file, channel = read_entry(source["source"] + " |", place)
    else:
        file, channel = source["source"], ""
    if 1 < len(channels) < len(source["channels"]):
        raise InputError(f"{place}: `channel` must be one channel of {file}, or all of them")
    if len(channels) == 1:
        channel = channel or str(source["channels"].index(channels[0]))
    return {"path": file, "channel": channel, "recording": recording["id"]}


def _rows(cut: Record, place: str) -> list[Record]:
    """A row for each supervision, or for the cut if it has none."""
    if "recording" not in cut:
        raise InputError(f"{place}: a {cut.get('type', 'cut')} without one `recording` is not read")
    cut_start = float(cut.get("start", 0))
    cut_end = cut_start + float(cut.get("duration", "inf"))
    supervisions = cut.get("supervisions") or [{}]
    rows = []
    for supervision in supervisions:
        start = cut_start + float(supervision.get("start", 0))
        end = min(cut_end, start + float(supervision.get("duration", "inf")))
        channels = _listed(supervision.get("channel", cut.get("channel")))
        row = _labels(cut, supervision) | _audio(cut["recording"], channels, place)
        row["id"] = cut["id"] if "id" in cut and len(supervisions) == 1 else supervision["id"]
        row["start"] = str(max(cut_start, start))
        row["end"] = str(end) if end < float("inf") else ""
        rows.append(row)
    return rows


def _labels(cut: Record, supervision: Record) -> Record:
    labels = {}
    for name, value in ((cut.get("custom") or {}) | (supervision.get("custom") or {}) | supervision).items():
        # A custom field must not pass for one of lhotse's own.
        has_role = find_columns([name]).keys() - {"speaker", "text"} or is_time_name(name)
        labels[f"custom_{name}" if has_role and name not in supervision else name] = value
    for name in ("recording_id", "duration", "custom", "alignment"):
        labels.pop(name, None)
    return labels


def reader(first: Record, path: Path, read: Callable[[Path], Iterable[Record]]) -> Reader | None:
    """What turns the records of `path` into rows, or None if its `first` is not one of lhotse's."""
    recordings: dict[str, Record] = {}
    supervisions: dict[str, list[Record]] = defaultdict(list)

    def beside(own: str, other: str) -> list[Record]:
        sibling = path.with_name(path.name.replace(own, other))
        return list(read(sibling)) if sibling != path and sibling.exists() else []

    is_cut = str(first.get("type")).endswith("Cut") or isinstance(first.get("recording"), dict)
    is_recording = "sources" in first and "sampling_rate" in first
    if is_recording:
        for supervision in beside("recordings", "supervisions"):
            supervisions[str(supervision.get("recording_id"))].append(supervision)
    elif not is_cut:
        if "recording_id" not in first or "start" not in first or "file" in find_columns(first):
            return None
        recordings = {str(record.get("id")): record for record in beside("supervisions", "recordings")}

    def rows(record: Record, place: str) -> list[Record]:
        try:
            if is_cut:
                return _rows(record, place)
            if is_recording and record["id"] in supervisions:
                return _rows({"recording": record, "supervisions": supervisions[record["id"]]}, place)
            if is_recording:
                return _rows({"recording": record, "id": record["id"]}, place)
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
