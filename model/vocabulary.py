"""The symbols that a fine-tuned model writes, and its error rates."""

import re
import unicodedata
from functools import cached_property
from typing import Literal

from rapidfuzz.distance import Levenshtein

from cpc_speech.model.settings import Settings

PADDING = -1
Kind = Literal["characters", "tokens", "classes"]

# Control characters, the soft hyphen, zero-width spaces, direction marks and the BOM.
INVISIBLE = re.compile(
    "[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\u00ad\u061c\u200b\u200e\u200f\u202a-\u202e\u2060-\u206f\ufeff]"
)
JOINER, NON_JOINER = "\u200d", "\u200c"
JOINERS = re.compile(f"[{JOINER}{NON_JOINER}]+")
# Scripts whose spelling uses those two: Arabic, the Indic scripts, Myanmar, Khmer and Mongolian.
USES_JOINERS = re.compile("[\u0600-\u0dff\u1000-\u109f\u1780-\u18af\ufb50-\ufdff\ufe70-\ufefc]")


def normalise_words(text: str) -> list[str]:
    """The words in Unicode's NFC, without the invisible characters that are no part of their spelling."""
    words = (JOINERS.sub(_joiners_that_spell, word) for word in INVISIBLE.sub("", text).split())
    return [unicodedata.normalize("NFC", word) for word in words if word]


def _joiners_that_spell(match: re.Match[str]) -> str:
    before = match.string[: match.start()][-1:]
    after = match.string[match.end() :][:1]
    if not before or not USES_JOINERS.search(before + after):
        return ""
    joiners = "".join(dict.fromkeys(match[0]))
    # At a word's end there is nothing to keep apart, but a joiner still gives Malayalam's chillu letters.
    return joiners if after else joiners.replace(NON_JOINER, "")


class Vocabulary(Settings):
    label: str
    kind: Kind
    symbols: tuple[str, ...] = ()

    def split(self, text: str) -> list[str]:
        words = normalise_words(text)
        if self.kind == "tokens":
            return words
        if self.kind == "characters":
            return list(" ".join(words))
        return [" ".join(words)] if words else []

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {symbol: number for number, symbol in enumerate(self.symbols)}

    def encode(self, text: str) -> list[int]:
        return [self.numbers[symbol] for symbol in self.split(text)]

    def decode(self, numbers: list[int]) -> str:
        separator = "" if self.kind == "characters" else " "
        text = separator.join(self.symbols[number] for number in numbers)
        return " ".join(text.split())

    def errors(self, predictions: list[str], references: list[str]) -> dict[str, tuple[int, int]]:
        """The edit distance and the references' length: in symbols, and for characters in words too."""
        counts = {"error": self._edits_and_length(predictions, references)}
        if self.kind == "characters":
            words = Vocabulary(label=self.label, kind="tokens")
            counts["error.words"] = words._edits_and_length(predictions, references)
        return counts

    def _edits_and_length(self, predictions: list[str], references: list[str]) -> tuple[int, int]:
        edits = length = 0
        for prediction, reference in zip(predictions, references, strict=True):
            symbols = self.split(reference)
            edits += Levenshtein.distance(self.split(prediction), symbols)
            length += len(symbols)
        return edits, length
