"""Counts and lists, as messages give them."""

from collections.abc import Sequence


def counted(count: int, noun: str) -> str:
    """Such as "1 file" or "1,200 files"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def first_few(names: Sequence[str], separator: str = ", ", limit: int = 4) -> str:
    shown = [*names[:limit], "..."] if len(names) > limit else names
    return separator.join(shown)
