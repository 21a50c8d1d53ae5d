import itertools
from pathlib import Path

import numpy as np
import pytest

from cpc_speech.api import Abx, AbxSettings, FeatureSource, load_corpus, load_model
from cpc_speech.validation.abx.dtw import dtw_distances
from cpc_speech.validation.abx.store import FrameStore
from tests.helpers import read, write_corpus


def slow_dtw(x, y):
    x, y = x.astype(float), y.astype(float)
    x, y = (frames / np.linalg.norm(frames, axis=1, keepdims=True) for frames in (x, y))
    cost, paths = np.arccos((x @ y.T).clip(-1, 1)) / np.pi, {(-1, -1): (0, 0)}
    for i, j in np.ndindex(cost.shape):
        total, steps = min(paths[at] for at in [(i - 1, j - 1), (i, j - 1), (i - 1, j)] if at in paths)
        paths[i, j] = total + cost[i, j], steps + 1
    total, steps = paths[len(x) - 1, len(y) - 1]
    return total / steps


@pytest.mark.parametrize("most_repeats", [1, 3])
@pytest.mark.parametrize("offset", [0, 100, 10_000])
def test_dtw_of_stored_items_matches_the_textbook(most_repeats, offset, tmp_path):
    """Items overlap, so some frames are equal. A large offset makes all frames nearly equal."""
    random = np.random.default_rng(0)
    frames = offset + random.standard_normal((200, 5), np.float32)
    frames = frames.repeat(random.integers(most_repeats, size=200) + 1, 0)
    first = random.integers(100, size=16)
    end = first + random.integers(1, 14, 16)
    with (tmp_path / "frames").open("w+b") as file:
        store = FrameStore(file, first, end, 5)
        for items in np.split(np.arange(16), 2):
            for start, block in zip([0, 33, 33, 90], np.split(frames, [33, 33, 90]), strict=True):
                store.write(items, block, start)
            store.end_utterance(items)
        stored = [store.read(item) for item in range(16)]
    assert any(len(item.distinct) < len(item.is_new) for item in stored) == (most_repeats > 1)
    unit = frames / np.linalg.norm(frames, axis=1, keepdims=True)
    items = [unit[a:b] for a, b in zip(first, end, strict=True)]
    expected = [[slow_dtw(a, b) for b in items] for a in items]
    np.testing.assert_allclose(dtw_distances(stored, stored), expected, atol=1e-5)


def test_abx_tells_apart_phones_whose_frames_are_nearly_equal():
    class NearlyConstant(FeatureSource):
        def features(self, audio):
            random = np.random.default_rng(0)
            phones = random.standard_normal((2, 16))[np.arange(100) % 2]
            return 10_000 + phones + 0.1 * random.standard_normal((100, 16))

    write_corpus()
    lines = [f"s0u0 {n / 100} {n / 100 + 0.009} {'pq'[n % 2]} x y s0" for n in range(16)]
    Path("a.item").write_text("\n".join(lines))
    assert Abx(load_corpus("corpus"), None, AbxSettings(items="a.item")).errors(NearlyConstant()) == {
        "within": 0
    }


def test_abx_from_an_item_file_matches_every_triple_counted(cpc, trained):
    model, items = load_model(trained), []
    lines = ["#file onset offset #phone prev-phone next-phone speaker"]
    for file in write_corpus(speakers=2, each=3):
        for phone, first in (("a", 10), ("b", 50)):
            lines.append(f"{file.stem} {first / 100} {first / 100 + 0.07} {phone} x y {file.parent.name}")
            items.append((file.parent.name, phone, model.features(file)[first : first + 7]))
    Path("a.item").write_text("\n".join(lines))
    cpc(
        "abx",
        f"checkpoint={trained}",
        "corpus=corpus",
        "abx.items=a.item",
        "abx.max_group=None",
        "abx.max_x_speakers=None",
        "precision=fp32",
    )
    wrong = {"within": [], "across": []}
    for a, b, x in itertools.permutations(items, 3):
        if a[0] == b[0] and a[1] == x[1] != b[1]:
            wrong["within" if x[0] == a[0] else "across"].append(slow_dtw(x[2], a[2]) > slow_dtw(x[2], b[2]))
    assert read(1, "abx")["errors"]["model"] == pytest.approx(
        {name: np.mean(found) for name, found in wrong.items()}
    )
    assert read(1, "abx")["counts"] == {"items": 12, "speakers": 2} | {
        f"{n}_triples": len(w) for n, w in wrong.items()
    }


def test_abx_from_phones_beats_chance(cpc, refused, trained):
    cpc(
        "abx",
        f"checkpoint={trained}",
        "abx.max_group=2",
        "abx.max_x_speakers=1",
        "abx.baselines=true",
        "out=out",
    )
    errors = read(1, "abx")["errors"]
    assert Path("out/abx.json").read_text() == Path("logs/1/abx.json").read_text()
    assert list(errors) == ["model", "untrained", "logmel", "mfcc", "standardised_mfcc"]
    assert max(errors["model"].values()) < 0.4
    write_corpus()
    assert "needs phones" in refused("abx", f"checkpoint={trained}", "corpus=corpus")


def test_errors_are_averaged_over_contexts_then_speakers_then_phones():
    class Directions(FeatureSource):
        def features(self, audio):
            return np.eye(2)[np.arange(100) % 2]

    # In a cell that is right, both A point one way and B the other. In one that is wrong, B sides with one A.
    right, wrong, lines = (0, 2, 1), (0, 1, 2), []
    cells = [
        ("p", "s0", "x", wrong),
        ("p", "s0", "y", right),
        ("p", "s0", "z", right),
        ("p", "s1", "w", wrong),
    ]
    for phone, speaker, context, frames in [*cells, ("q", "s0", "v", right)]:
        for frame, label in zip(frames, (phone, phone, "other"), strict=True):
            lines.append(f"s0u0 {frame / 100} {frame / 100 + 0.009} {label} {context} {context} {speaker}")
    write_corpus()
    Path("a.item").write_text("\n".join(lines))
    errors = Abx(load_corpus("corpus"), None, AbxSettings(items="a.item")).errors(Directions())
    assert errors["within"] == pytest.approx(((0.75 / 3 + 0.75) / 2 + 0) / 2)
