"""Phone alignments: CTM, a table with a header, Praat TextGrids, or the CPC paper's one integer per 10 ms."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np

from cpc_speech.data.entry import parse_time
from cpc_speech.data.sources.formats.records import Header, read_records
from cpc_speech.data.sources.formats.textgrids import SILENCE, Interval, read_textgrids
from cpc_speech.data.table import Table
from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import FRAME, FRAMES_PER_SECOND

UNLABELLED = -1
SLACK = 25  # frames by which an alignment may run past its audio
LEAST_COVERED = 0.6  # labels that end before this share of their audio were made for other audio
SILENCES = {"sil", "sp", "spn", "nsn", "pau", "h#", "epi", "<eps>"}

POSITION_MARK = re.compile(r"(?<=.)_[BIES]$")  # Kaldi's place in the word: begin, inside, end or single
IPA_STRESS = re.compile("[\u02c8\u02cc]")
ARPABET_VOWEL = "A[AEHOWXY]|AXR|E[HRY]|I[HXY]|O[WY]|U[HWX]"
ARPABET = re.compile(rf"(?i){ARPABET_VOWEL}|[BDFGKLMNPQRSTVWYZ]|[CDHJSTWZ]H|NG|[DN]X|E[LMN]")
STRESSED_VOWEL = re.compile(rf"(?i)({ARPABET_VOWEL})[012]")

COLUMNS = {
    "file": "file id utterance utteranceid uttid utt fileid filename",
    "start": "start onset begin starttime begintime tmin xmin",
    "end": "end offset stop endtime tmax xmax",
    "duration": "duration dur",
    "phone": "phone phoneme label",
}


@dataclass(frozen=True)
class Alignments:
    names: list[str]
    segments: dict[str, np.ndarray]  # per utterance, rows of first frame, end frame and phone number

    def frames(self, utterance: str, count: int) -> np.ndarray:
        """The phone number of each frame."""
        labels = np.full(count, UNLABELLED)
        for first, end, phone in self.segments.get(utterance, np.empty((0, 3), int)).tolist():
            labels[first:end] = phone
        return labels


def read_alignments(path: Path, table: Table) -> Alignments:
    """Read the labels of the table's utterances, and refuse labels made for other audio."""
    if not path.exists():
        raise InputError(f"phones {path} does not exist")
    is_praat = path.is_dir() or path.suffix.lower() == ".textgrid"
    intervals = read_textgrids(path, table) if is_praat else _read_text(path)

    frames = dict(zip(table.id, (table.length // FRAME).tolist(), strict=True))
    inventory: set[str] = set()  # of the whole file, so that a part of the corpus is read as the whole is
    numbers: dict[str, int] = {}
    flat: dict[str, list[int]] = defaultdict(list)  # three numbers for each interval
    for utterance, (start, end, label) in intervals:
        inventory.add(label)
        if utterance in frames:
            number = numbers.setdefault(label, len(numbers))
            flat[utterance] += [round(start * FRAMES_PER_SECOND), round(end * FRAMES_PER_SECOND), number]
    if not flat:
        raise InputError(
            f"{path} has labels for none of the corpus's utterances, whose ids are like {table.id[0]}"
        )

    phone_of = _without_marks(inventory)
    names = list(dict.fromkeys(phone_of[label] for label in numbers))
    _refuse_words(path, names)
    phone_numbers = np.array([names.index(phone_of[label]) for label in numbers])
    segments = {}
    for utterance, values in flat.items():
        rows = np.array(values, np.int32).reshape(-1, 3)
        rows[:, 2] = phone_numbers[rows[:, 2]]
        segments[utterance] = rows[rows[:, 0].argsort()]
    _check_lengths(path, segments, frames)
    return Alignments(names, segments)


def _without_marks(labels: set[str]) -> dict[str, str]:
    """AH0, AH1 and AH_B are one phone. Elsewhere such endings are tones, so the whole inventory decides."""
    phones = {label: IPA_STRESS.sub("", label) or label for label in labels}
    if _nearly_all(POSITION_MARK.search, phones.values()):
        phones = {label: POSITION_MARK.sub("", phone) for label, phone in phones.items()}

    numbered = {
        phone for phone in phones.values() if phone[-1].isdigit() and phone[:-1].lower() not in SILENCES
    }
    unnumbered = set(phones.values()) - numbered
    if all(map(STRESSED_VOWEL.fullmatch, numbered)) and _nearly_all(ARPABET.fullmatch, unnumbered):
        phones = {label: phone[:-1] if phone in numbered else phone for label, phone in phones.items()}
    return phones


def _nearly_all(test: Callable[[str], object], labels: Iterable[str]) -> bool:
    """Every aligner has a few labels of its own for noise and unknown words."""
    speech = {label for label in labels if label.lower() not in SILENCES}
    return sum(bool(test(label)) for label in speech) >= 0.8 * len(speech)


def _refuse_words(path: Path, names: list[str]) -> None:
    words = [name for name in names if len(name) > 3 and name.isascii() and name.isalpha()]
    if len(words) > max(2, 0.3 * len(names)):
        raise InputError(
            f"{path} holds words, such as {words[0]!r} and {words[1]!r}, where phones are needed"
        )


def _check_lengths(path: Path, segments: dict[str, np.ndarray], frames: dict[str, int]) -> None:
    ends = {utterance: int(rows[:, 1].max()) for utterance, rows in segments.items()}
    for utterance, end in ends.items():
        if end > frames[utterance] + SLACK:
            raise InputError(
                f"{path} does not match the audio: {utterance} has labels for "
                f"{end / FRAMES_PER_SECOND:g} s but lasts {frames[utterance] / FRAMES_PER_SECOND:g} s"
            )
    covered = sum(ends.values()) / max(1, sum(frames[utterance] for utterance in ends))
    if covered < LEAST_COVERED:
        raise InputError(f"{path} does not match the audio: its labels end {covered:.0%} of the way through")


def _read_text(path: Path) -> Iterator[tuple[str, Interval]]:
    header, records = read_records(path, COLUMNS)
    if header:
        header.require(path, "file", "start", "duration" if "duration" in header.position else "end", "phone")
    may_be_frames = path.suffix.lower() != ".ctm"
    for place, fields in records:
        if header:
            yield _by_header(header, fields, place)
        elif may_be_frames and len(fields) > 1 and all(map(str.isdigit, fields[1:])):
            yield from ((fields[0], interval) for interval in _runs(fields[1:]))
        elif len(fields) in (5, 6) or (
            len(fields) > 6 and not may_be_frames
        ):  # CTM, perhaps with a confidence
            words = max(1, len(fields) - 5)  # of the id, which may have spaces if the confidence is there
            utterance = " ".join(fields[:words])
            start, duration, phone = fields[words + 1 : words + 4]
            begin = parse_time(start, place)
            yield utterance, Interval(begin, begin + parse_time(duration, place), phone or SILENCE)
        else:
            raise InputError(
                f"{place}: expected `id channel start duration phone`, or an id and an integer per frame"
            )


def _by_header(header: Header, fields: list[str], place: str) -> tuple[str, Interval]:
    record = header.by_role(fields, place)
    start = parse_time(record["start"], place)
    if "end" in record:
        end = parse_time(record["end"], place)
    else:
        end = start + parse_time(record["duration"], place)
    return record["file"], Interval(start, end, record["phone"] or SILENCE)


def _runs(frame_labels: list[str]) -> Iterator[Interval]:
    start = 0
    for phone, run in groupby(frame_labels):
        end = start + len(list(run))
        yield Interval(start / FRAMES_PER_SECOND, end / FRAMES_PER_SECOND, phone)
        start = end
