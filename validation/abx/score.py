"""ABX discrimination of triphones, as in ZeroSpeech and Libri-light.

A and X share their central phone and B has another, all in one context. The error is how often
X is nearer to B. A and B have one speaker; X has the same (within) or another (across).
"""

import random
import shutil
import tempfile
from collections import defaultdict
from functools import cache, partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from cpc_speech.configs.data import DataSettings
from cpc_speech.configs.schema import AbxSettings
from cpc_speech.data.corpus import Corpus
from cpc_speech.data.parallel import cores, read_ahead
from cpc_speech.data.phones import Alignments
from cpc_speech.data.table import number_texts
from cpc_speech.model.errors import InputError
from cpc_speech.validation.abx.items import Item, make_items, read_items
from cpc_speech.validation.abx.store import FrameStore, covered
from cpc_speech.validation.baseline_cache import cached_baseline_scores
from cpc_speech.validation.sources.base import FeatureSource

CONDITIONS = ("within", "across")
CELLS_AT_ONCE = 8_000_000  # of the tables of frames against frames
BLOCKS_PER_TASK = 64


class Block(NamedTuple):
    """One speaker in one context. Each entry is the items, by number, of one phone and speaker."""

    own: list[list[int]]  # A and B
    x: list[tuple[int, list[int]]]  # each with the entry of `own` that has its phone


def make_blocks(items: list[Item], settings: AbxSettings, seed: int) -> list[Block]:
    draws = random.Random(seed)

    def at_most(limit: int | None, things: list) -> list:
        return draws.sample(things, limit) if limit and len(things) > limit else things

    by_context: dict = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for number, item in enumerate(items):
        by_context[item.context][item.speaker][item.phone].append(number)
    blocks = []
    for by_speaker in by_context.values():
        sayings = defaultdict(list)
        for by_phone in by_speaker.values():
            for phone, group in by_phone.items():
                by_phone[phone] = at_most(settings.max_group, group)
                sayings[phone].append(by_phone[phone])
        for by_phone in (each for each in by_speaker.values() if len(each) > 1):
            x = []
            for at, (phone, own) in enumerate(by_phone.items()):
                drawn = at_most(settings.max_x_speakers and settings.max_x_speakers + 1, sayings[phone])
                others = at_most(settings.max_x_speakers, [group for group in drawn if group is not own])
                x += [(at, group) for group in [own] * (len(own) > 1) + others]
            blocks += [Block(list(by_phone.values()), x)] if x else []
    return blocks


class Abx:
    """The triples of one corpus, on which any number of sources can be scored."""

    def __init__(
        self,
        corpus: Corpus,
        phones: Alignments | None,
        settings: AbxSettings | None = None,
        seed: int = 0,
        cache: Path | None = None,
    ) -> None:
        self.corpus, settings, self.cache = corpus, settings or AbxSettings(), cache or DataSettings().cache
        if settings.items:
            items = read_items(Path(settings.items), corpus.table)
        elif phones:
            items = make_items(phones, corpus.table)
        else:
            raise InputError("abx needs phones=<alignments> or abx.items=<ZeroSpeech .item file>")
        self.blocks = make_blocks(items, settings, seed)
        if not self.blocks:
            raise InputError(
                f"the {len(items)} items give no ABX triple: no speaker has two phones in one context"
            )
        self.row, self.first, self.end = np.array([item[:3] for item in items]).T
        self.phone, self.speaker = (
            number_texts(i.phone for i in items),
            number_texts(i.speaker for i in items),
        )
        self.used = np.unique(
            [n for b in self.blocks for group in [*b.own, *(x for _, x in b.x)] for n in group]
        )
        self.counts = {"items": len(self.used), "speakers": len(np.unique(self.speaker[self.used]))}
        for own, xs in self.blocks:
            size = sum(map(len, own))
            for at, x in xs:
                name = f"{CONDITIONS[x is not own[at]]}_triples"
                triples = len(x) * (len(own[at]) - (x is own[at])) * (size - len(own[at]))
                self.counts[name] = self.counts.get(name, 0) + triples

    def errors(self, source: FeatureSource) -> dict[str, float]:
        """Each condition's error, averaged over contexts, then speakers, then pairs of phones."""
        task = (
            self.corpus.table.fingerprint(),
            self.row,
            self.first,
            self.end,
            self.phone,
            self.speaker,
            self.blocks,
        )
        return cached_baseline_scores(self.cache, source, task, lambda: self._errors(source))

    def _errors(self, source: FeatureSource) -> dict[str, float]:
        self.cache.mkdir(parents=True, exist_ok=True)
        tasks = [self.blocks[at : at + BLOCKS_PER_TASK] for at in range(0, len(self.blocks), BLOCKS_PER_TASK)]
        with tempfile.TemporaryFile(dir=self.cache) as scratch:
            compare = partial(self._compare, self._store(source, scratch))
            with threadpool_limits(1, "blas"):
                results = read_ahead(compare, tasks, cores())
                cells = np.concatenate(list(tqdm(results, "ABX", len(tasks), False, delay=1, disable=None)))
        for columns in (4, 3, 1):  # a row is condition, A's phone, B's phone, speaker, error
            keys = np.ravel_multi_index(
                tuple(cells[:, :columns].T.astype(int)), [int(cells.max(initial=0)) + 1] * columns
            )
            _, first, group = np.unique(keys, return_index=True, return_inverse=True)
            cells = np.column_stack(
                [cells[first, :-1], np.bincount(group, cells[:, -1]) / np.bincount(group)]
            )
        if not len(cells):
            raise InputError("no ABX triple is left once the bad files are skipped")
        return {CONDITIONS[int(row[0])]: float(row[-1]) for row in cells}

    def _store(self, source: FeatureSource, scratch: IO[bytes]) -> FrameStore:
        order = self.used[np.argsort(self.row[self.used], kind="stable")]
        rows, firsts = np.unique(self.row[order], return_index=True)
        by_row, store = np.split(order, firsts[1:]), FrameStore(scratch, self.first, self.end, source.dim)
        needed = 4 * source.dim * sum(len(covered(self.first[items], self.end[items])) for items in by_row)
        if needed > shutil.disk_usage(self.cache).free:
            raise InputError(
                f"abx needs {needed / 1e9:.1f} GB in {self.cache}, more than is free. Set data.cache_dir"
            )
        table, bad_files = self.corpus.table[rows], self.corpus.bad_files
        for _ in source.map(lambda at, blocks: store.write(by_row[at], blocks), table, bad_files):
            pass
        return store

    def _compare(self, store: FrameStore, blocks: list[Block]) -> np.ndarray:
        from cpc_speech.validation.abx.dtw import cell_errors, dtw_distances  # Numba is slow to import

        def members(groups: list[list[int]]) -> np.ndarray:
            """The readable items, and the group of each."""
            pairs = np.array([(n, at) for at, group in enumerate(groups) for n in group])
            return pairs[store.has(pairs[:, 0])].T.copy()

        read = cache(store.read)  # neighbouring blocks share a context, and so their items
        cells = [np.empty((0, 5))]
        for own, xs in blocks:
            (y, y_group), (x, x_group) = members(own), members([group for _, group in xs])
            if not len(x) or not len(y):
                continue
            rows, columns = ([*map(read, items.tolist())] for items in (x, y))
            size = 1 + CELLS_AT_ONCE // (
                max(len(r.distinct) for r in rows) * sum(len(c.distinct) for c in columns)
            )
            distances = np.concatenate(
                [dtw_distances(rows[at : at + size], columns) for at in range(0, len(x), size)]
            )
            a_group = np.array([at for at, _ in xs])
            cells.append(cell_errors(distances, x, x_group, a_group, y, y_group, self.phone, self.speaker))
        return np.concatenate(cells)
