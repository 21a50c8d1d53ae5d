"""Which part of its file each utterance is, once the files' lengths and channels are known."""

from pathlib import Path

import numpy as np

from cpc_speech.configs.data import DataSettings
from cpc_speech.data.scan import Headers
from cpc_speech.data.sources.listing import Listing, Times
from cpc_speech.data.sources.times import UNITS
from cpc_speech.model.audio import MIXED
from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import SAMPLE_RATE

SLACK = SAMPLE_RATE // 2  # rounded end times may overshoot their file
SHORTEST_TYPICAL = SAMPLE_RATE // 20  # a unit that makes most utterances shorter than this is wrong
SIDES = {"": MIXED, "-1": MIXED, "average": MIXED, "a": 0, "b": 1, "l": 0, "r": 1, "left": 0, "right": 1}


def _in_samples(times: Times, unit: str, rate: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    per_second = rate.clip(min=1) if unit == "samples" else {"seconds": 1, "milliseconds": 1000}[unit]
    return np.rint(times.start * (SAMPLE_RATE / per_second)), np.rint(times.end * (SAMPLE_RATE / per_second))


def _outside(start: np.ndarray, end: np.ndarray, length: np.ndarray) -> np.ndarray:
    return (start >= np.minimum(end, length)) | (np.isfinite(end) & (end > length + SLACK))


def _find_unit(times: Times, headers: Headers, source: Path) -> str:
    """The one unit in which the times fit the audio."""
    rows = (headers.rate > 0) & ((times.start > 0) | np.isfinite(times.end))
    if not rows.any():
        return "seconds"
    fitting = []
    for unit in UNITS:
        start, end = _in_samples(times, unit, headers.rate)
        lengths = (np.minimum(end, headers.length) - start)[rows]
        share_outside = _outside(start, end, headers.length)[rows].mean()
        if share_outside >= 0.5 or np.median(lengths) < SHORTEST_TYPICAL:
            continue
        if times.duration is not None:
            differences = abs(lengths / SAMPLE_RATE - times.duration[rows])
            if np.median(differences) < 0.05:
                return unit
        fitting.append(unit)

    if not fitting:
        return "seconds"  # the rows are then reported as lying outside their files
    has_fractions = (times.start % 1).any()  # which milliseconds seldom have
    if "seconds" in fitting and ("milliseconds" not in fitting or has_fractions):
        return "seconds"
    if fitting == ["samples"] or (fitting == ["milliseconds", "samples"] and times.is_speechbrain):
        return "samples"
    raise InputError(
        f"{source} does not say the unit of {times.names}, and they fit the audio as {' or '.join(fitting)}. "
        "data.time_unit decides"
    )


def find_spans(
    times: Times | None, headers: Headers, source: Path, settings: DataSettings
) -> tuple[np.ndarray, np.ndarray, dict[int, str]]:
    """Start and end at the model's rate, and what is wrong with the rows that lie outside their files."""
    length = headers.length
    if times is None:
        return np.zeros_like(length), length, {}
    if times.is_speechbrain:
        times.end[(times.start == 0) & (times.end == 0)] = np.inf
    unit = times.unit or settings.time_unit or _find_unit(times, headers, source)
    start, end = _in_samples(times, unit, headers.rate)
    faults = {
        row: f"{start[row] / SAMPLE_RATE:g} to {end[row] / SAMPLE_RATE:g} s is not within its "
        f"{length[row] / SAMPLE_RATE:g} s"
        for row in np.flatnonzero(_outside(start, end, length) & (headers.rate > 0)).tolist()
    }
    return np.minimum(start, length).astype(np.int64), np.minimum(end, length).astype(np.int64), faults


def find_channels(
    listing: Listing, headers: Headers, source: Path, settings: DataSettings
) -> tuple[np.ndarray, dict[int, str]]:
    """Each row's channel from 0, and what is wrong with the rows whose file lacks it."""
    channel = np.full(len(listing.file), MIXED, np.int16)
    # Beside mono files alone, a `channel` is only a label: their origin, or a YouTube channel.
    if "channel" not in listing.given or (headers.channels <= 1).all():
        return channel, {}
    texts = listing.given["channel"].tolist()
    is_numbered = np.zeros(len(channel), bool)
    for row, text in enumerate(texts):
        number = text.removesuffix(".0")  # as a spreadsheet may write it
        if number.isdecimal() and len(number) < 5:
            channel[row] = int(number)
            is_numbered[row] = True
        elif text.lower() in SIDES:
            channel[row] = SIDES[text.lower()]
        else:
            raise InputError(
                f"{source}: channel {text!r} is not a number, A or B, or left or right. "
                "Rename the column if it does not choose a channel of the audio"
            )
    first = settings.first_channel if listing.first_channel is None else listing.first_channel
    if first is None:
        first = _find_first_channel(channel[is_numbered], headers.channels[is_numbered], source)
    channel[is_numbered] -= first
    is_lacking = (headers.channels > 1) & ((channel >= headers.channels) | (is_numbered & (channel < 0)))
    channel[headers.channels <= 1] = MIXED
    return channel, {
        row: f"channel {texts[row]} is not among its {headers.channels[row]}, counting from {first}"
        for row in np.flatnonzero(is_lacking).tolist()
    }


def _find_first_channel(numbers: np.ndarray, channels_in_file: np.ndarray, source: Path) -> int:
    """A listed 0 shows that channels count from 0, and a file's number of channels that they count from 1."""
    has_several = channels_in_file > 1
    if not has_several.any() or (numbers == 0).any():
        return 0
    if (numbers == channels_in_file)[has_several].any():
        return 1
    raise InputError(
        f"{source} does not show whether its channels count from 0 or 1. data.first_channel decides"
    )
