"""What a manifest's columns mean. One that bears on the audio or the speaker is used, or refused by name."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from cpc_speech.configs.data import DataSettings
from cpc_speech.data.entry import plain_name, words_of_name
from cpc_speech.data.sources.listing import Columns, Listing, NotAManifest, Place
from cpc_speech.data.sources.times import take_times
from cpc_speech.data.table import number_texts
from cpc_speech.model.errors import InputError

# What each column may be called, best name first, ignoring case, spaces and punctuation.
COLUMNS = {
    "file": "path audiofilepath filepath audiopath wavpath wav file filename wavfilename audiofile audio "
    "wavfile audiofilename fname relativepath",
    "id": "id uttid utteranceid utt",
    "speaker": "speaker speakerid spkid spk clientid speakername",
    "recording": "recording recordingid session sessionid chapter chapterid",
    "channel": "channel channelid channelindex channelidx channelnumber channelselector chan ch",
    "text": "text sentence transcript transcription normalizedtext wrd words txt",
    "tier": "tier tiername tierid",
}
# Speakers by another name, for manifests that have none of the above.
OTHER_SPEAKER_NAMES = re.compile(
    r"(speaker|spkr?|talker|reader|narrator|actor|voice|participant|subject|person|user|client|singer)"
    r"(id|name|label|code|no|num|number|idx|index|key)?"
)
UNKNOWN_SPEAKER = "N/A", "n/a", "NaN", "null", "None"
SPEAKER_WORDS = {"speaker", "speakers", "spk", "spkr", "talker"}
# Beside one of those words, these describe the speaker without naming them, as in `speaker_age`.
TRAITS = re.compile("gender|sex|age|accent|dialect|lang|count|num|emb|role|native|change|overlap|info|^n")


def _named(role: str, header: Iterable[str]) -> list[str]:
    plain = {name: plain_name(name) for name in header}
    return [name for alias in COLUMNS[role].split() for name in plain if plain[name] == alias]


def find_columns(header: Iterable[str]) -> dict[str, str]:
    """Map each role that the header has to its column."""
    header = list(header)
    candidates = {role: _named(role, header) for role in COLUMNS}
    return {role: names[0] for role, names in candidates.items() if names}


def is_transcript_name(name: str) -> bool:
    return "text" in find_columns([name])


def first_named(wanted: Iterable[str], header: Iterable[str]) -> str | None:
    """The first of the wanted columns that the header has, as the header spells it."""
    header = list(header)
    return next((name for each in wanted for name in header if plain_name(name) == plain_name(each)), None)


def text_column(header: Iterable[str], path: Path, settings: DataSettings) -> str | None:
    """The column that data.text_column names, or else one with a usual name for transcripts."""
    header = list(header)
    if not settings.text_columns:
        return find_columns(header).get("text")
    name = first_named(settings.text_columns, header)
    if name is None:
        raise InputError(
            f"{path} has no column {' or '.join(map(repr, settings.text_columns))}, which data.text_column "
            f"names. It has: {', '.join(header)}. Where tables differ, give a list with a column of each"
        )
    return name


def _speaker_column(columns: Columns, path: Path, settings: DataSettings, fallback: str) -> str | None:
    if settings.speaker_column is not None:
        name = first_named([str(settings.speaker_column)], columns)
        if name is None:
            raise InputError(
                f"{path} has no column {settings.speaker_column!r}, which data.speaker_column names. "
                f"It has: {', '.join(columns)}"
            )
        return name
    if settings.speaker_pattern:
        return None
    filled = [name for name in columns if (columns[name] != "").any()]
    found = _named("speaker", filled)
    if not found:
        found = [name for name in filled if OTHER_SPEAKER_NAMES.fullmatch(plain_name(name))]
    if not found:
        for name in filled:
            words = words_of_name(name)
            if words & SPEAKER_WORDS and not any(map(TRAITS.match, words)):
                raise InputError(f"{path}: does `{name}` hold the speakers? data.speaker_column decides")
        return fallback if fallback in filled else None
    for other in found[1:]:
        if not np.array_equal(number_texts(columns[found[0]]), number_texts(columns[other])):
            raise InputError(
                f"{path}: `{found[0]}` and `{other}` disagree about the speakers. data.speaker_column decides"
            )
    return found[0]


def _rows_of_named_tiers(columns: Columns, settings: DataSettings) -> np.ndarray | None:
    """ELAN exports a column per tier, or a row per annotation. data.text_column names a tier in both."""
    roles = find_columns(columns)
    if not settings.text_columns or not {"tier", "text"} <= roles.keys():
        return None
    if first_named(settings.text_columns, columns):
        return None
    wanted = set(map(plain_name, settings.text_columns))
    tiers = columns[roles["tier"]].tolist()
    # By ELAN's custom, `tx@ann` is the tier `tx` of the speaker `ann`.
    chosen = {tier for tier in set(tiers) if wanted & {plain_name(tier), plain_name(tier.partition("@")[0])}}
    return np.flatnonzero([tier in chosen for tier in tiers]) if chosen else None


def _refuse_mixed_tiers(
    tiers: np.ndarray, speakers: np.ndarray | None, path: Path, roles: dict[str, str]
) -> None:
    """Only one of a speaker's tiers is the transcript: the others hold translations, glosses or notes."""
    names = list(dict.fromkeys(tiers.tolist()))
    if len(names) == 1:
        return
    if speakers is not None and (speakers != "").all():
        pairs = set(zip(speakers.tolist(), tiers.tolist(), strict=True))
        if len(pairs) == len(set(speakers.tolist())):  # one tier for each speaker
            return
    raise InputError(
        f"{path}: `{roles['text']}` mixes the tiers {', '.join(names[:10])} of `{roles['tier']}`. "
        f"Set data.text_column to the tier of the transcripts, or to {roles['text']} to take every row"
    )


def interpret(
    columns: Columns, path: Path, place: Place, settings: DataSettings, speaker_fallback: str = ""
) -> Listing:
    """Give the columns their roles. Those without one are kept as labels."""
    tier_rows = _rows_of_named_tiers(columns, settings)
    if tier_rows is not None:
        chosen = {name: values[tier_rows] for name, values in columns.items()}
        settings = settings.model_copy(update={"text_column": find_columns(columns)["text"]})
        return interpret(chosen, path, lambda row: place(int(tier_rows[row])), settings, speaker_fallback)

    roles = find_columns(columns)
    if "file" not in roles:
        raise NotAManifest(
            f"{path} has no column of audio paths, such as `path`. It has: {', '.join(columns)}"
        )
    pathless = np.flatnonzero(columns[roles["file"]] == "")
    if len(pathless):
        raise InputError(f"{place(pathless[0])}: no audio path")

    listing = Listing(columns[roles["file"]], has_table=True)
    listing.given = {role: columns[roles[role]] for role in ("id", "recording", "channel") if role in roles}
    speaker = _speaker_column(columns, path, settings, speaker_fallback)
    if speaker:
        for unknown in UNKNOWN_SPEAKER:
            columns[speaker][columns[speaker] == unknown] = ""
        listing.given["speaker"] = columns[speaker]
        listing.speakers_from = [f"column `{speaker}` of {path.name}"]
    listing.times = take_times(columns, path, place)
    del columns[roles["file"]]

    text = text_column(columns, path, settings)
    if listing.times and text and "tier" in roles and not settings.text_columns:
        _refuse_mixed_tiers(columns[roles["tier"]], listing.given.get("speaker"), path, roles)
    listing.labels = dict(columns)
    if speaker == "speaker":  # the table has a column of that name already
        del listing.labels["speaker"]
    if text:
        listing.labels["text"] = columns[text]
    return listing
