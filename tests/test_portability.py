"""The commands work without the calls that only Unix has."""

import os
from pathlib import Path

from tests.helpers import write_corpus


def test_abx_scores_alike_without_unix_calls(cpc, monkeypatch):
    write_corpus()
    items = [
        f"s{speaker}u{n} {at / 10} {at / 10 + 0.08} {'ab'[at % 2]} x x s{speaker}\n"
        for speaker in range(3)
        for n in range(4)
        for at in range(4)
    ]
    Path("a.item").write_text("".join(items))
    words = ["checkpoint=mfcc", "corpus=corpus", "abx.items=a.item"]
    cpc("abx", *words, "data.cache_dir=cache", "out=unix")
    for name in ("pread", "sched_getaffinity"):
        monkeypatch.delattr(os, name, raising=False)
    cpc("abx", *words, "data.cache_dir=other-cache", "out=elsewhere")
    assert Path("elsewhere/abx.json").read_text() == Path("unix/abx.json").read_text()
