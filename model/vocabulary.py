"""The symbols that a fine-tuned model writes, and its error rates."""

import unicodedata
from functools import cached_property
from typing import Literal

from rapidfuzz.distance import Levenshtein

from .settings import Settings

PADDING = -1


class Vocabulary(Settings):
    label: str
    kind: Literal["characters", "tokens", "classes"]
    symbols: tuple[str, ...] = ()

    def split(self, text: str) -> list[str]:
        words = unicodedata.normalize("NFC", text).split()
        if self.kind == "classes":
            return [" ".join(words)] if words else []
        return words if self.kind == "tokens" else list(" ".join(words))

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {symbol: number for number, symbol in enumerate(self.symbols)}

    def encode(self, text: str) -> list[int]:
        return [self.numbers[symbol] for symbol in self.split(text)]

    def decode(self, numbers: list[int]) -> str:
        return " ".join(
            ("" if self.kind == "characters" else " ").join(self.symbols[n] for n in numbers).split()
        )

    def errors(self, predictions: list[str], truths: list[str]) -> dict[str, tuple[int, int]]:
        """Edits, and the length of the truth: in symbols, and for characters in words too."""
        levels = {"error": self}
        if self.kind == "characters":
            levels["error.words"] = Vocabulary(label=self.label, kind="tokens")
        counts = {}
        for name, level in levels.items():
            pairs = [
                (level.split(one), level.split(other)) for one, other in zip(predictions, truths, strict=True)
            ]
            counts[name] = (
                sum(Levenshtein.distance(*pair) for pair in pairs),
                sum(len(truth) for _, truth in pairs),
            )
        return counts
