"""ABX discrimination of triphones, as in ZeroSpeech and Libri-light.

A and X share their central phone and B has another, all in one context. The error is how often
X is nearer to B. A and B have one speaker; X has the same (within) or another (across).
"""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from cpc_speech.configs.commands import AbxSettings
from cpc_speech.configs.data import DataSettings
from cpc_speech.data.corpus import Corpus
from cpc_speech.data.phones import Alignments
from cpc_speech.data.system.parallel import cores, read_ahead
from cpc_speech.data.table import number_texts
from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import FRAMES_PER_SECOND
from cpc_speech.validation.abx.blocks import Block, Group, count_triples, items_used, make_blocks
from cpc_speech.validation.abx.items import make_items, read_items
from cpc_speech.validation.abx.store import Frames, FrameStore, covered
from cpc_speech.validation.baseline_cache import cached_baseline_scores
from cpc_speech.validation.bootstrap import Score, with_interval
from cpc_speech.validation.sources.base import FeatureSource
from cpc_speech.validation.sources.layers import OneLayer

CONDITIONS = ("within", "across")
FRAME_PAIRS_AT_ONCE = 8_000_000
BLOCKS_PER_TASK = 64
# A cell is all the triples of one group each for A, B and X.
CELL_COLUMNS = ("condition", "phone of A", "phone of B", "speaker of A and B", "error")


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
        self.corpus = corpus
        self.cache = cache or DataSettings().cache
        settings = settings or AbxSettings()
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
        self.phone = number_texts(item.phone for item in items)
        self.speaker = number_texts(item.speaker for item in items)
        self.used = np.array(sorted(items_used(self.blocks)))
        speakers = np.unique(self.speaker[self.used])
        self.counts = {"items": len(self.used), "speakers": len(speakers), **count_triples(self.blocks)}
        self.scores_of_layers: dict[OneLayer, dict[str, Score]] = {}  # that were computed together

    def errors(self, source: FeatureSource) -> dict[str, float]:
        """Each condition's error, averaged over contexts, then speakers, then pairs of phones."""
        return {condition: score.value for condition, score in self.scores(source).items()}

    def scores(self, source: FeatureSource) -> dict[str, Score]:
        """The errors, with intervals from resampling the speakers of A and B."""
        task = (
            self.corpus.table.fingerprint(),
            self.row,
            self.first,
            self.end,
            self.phone,
            self.speaker,
            self.blocks,
        )
        found = cached_baseline_scores(self.cache, source, task, lambda: self._scores(source))
        return {condition: Score(*score) for condition, score in found.items()}

    def _scores(self, source: FeatureSource) -> dict[str, Score]:
        if not isinstance(source, OneLayer):
            return self._score_columns(source, [slice(0, source.dim)])[0]
        if source not in self.scores_of_layers:
            layers = source.joined.layers
            found = self._score_columns(source.joined.source, [layer.columns for layer in layers])
            self.scores_of_layers = dict(zip(layers, found, strict=True))
        return self.scores_of_layers[source]

    def _score_columns(self, source: FeatureSource, columns: list[slice]) -> list[dict[str, Score]]:
        """Each range of the source's columns is scored by itself."""
        self.cache.mkdir(parents=True, exist_ok=True)
        with ExitStack() as files:
            stores = []
            for each in columns:
                scratch = files.enter_context(tempfile.TemporaryFile(dir=self.cache))
                stores.append(FrameStore(scratch, self.first, self.end, each.stop - each.start))
            self._fill(source, stores, columns)
            return [_scores_of_cells(self._cells(store)) for store in stores]

    def _fill(self, source: FeatureSource, stores: list[FrameStore], columns: list[slice]) -> None:
        """Compute the frames of the items."""
        in_row_order = self.used[np.argsort(self.row[self.used], kind="stable")]
        rows, starts = np.unique(self.row[in_row_order], return_index=True)
        items_by_row = np.split(in_row_order, starts[1:])

        frames = sum(len(covered(self.first[items], self.end[items])) for items in items_by_row)
        distinct = frames * min(1, source.frame_rate / FRAMES_PER_SECOND)
        needed = distinct * source.dim * np.dtype(np.float32).itemsize
        if needed > shutil.disk_usage(self.cache).free:
            raise InputError(
                f"abx needs {needed / 1e9:.1f} GB in {self.cache}, more than is free. Set data.cache_dir"
            )

        def write(at: int, blocks: Iterator[np.ndarray]) -> None:
            start = 0
            for block in blocks:
                for store, own in zip(stores, columns, strict=True):
                    store.write(items_by_row[at], block[:, own], start)
                start += len(block)
            for store in stores:
                store.end_utterance(items_by_row[at])

        for _ in source.map(write, self.corpus.table[rows], self.corpus.bad_files):
            pass

    def _cells(self, store: FrameStore) -> np.ndarray:
        tasks = [self.blocks[at : at + BLOCKS_PER_TASK] for at in range(0, len(self.blocks), BLOCKS_PER_TASK)]
        with threadpool_limits(1, "blas"):
            results = read_ahead(partial(self._score_blocks, store), tasks, cores())
            shown = tqdm(results, desc="ABX", total=len(tasks), leave=False, delay=1, disable=None)
            cells = np.concatenate(list(shown))
        if not len(cells):
            raise InputError("no ABX triple is left once the bad files are skipped")
        return cells

    def _score_blocks(self, store: FrameStore, blocks: list[Block]) -> np.ndarray:
        """A row of CELL_COLUMNS for each cell."""
        from cpc_speech.validation.abx.dtw import count_errors  # Numba is slow to import

        read = cache(store.read)  # neighbouring blocks share a context, and so their items
        cells = [np.empty((0, len(CELL_COLUMNS)))]
        for block in blocks:
            own_items, own_group = _readable(store, block.own)
            x_items, x_group = _readable(store, [group for _, group in block.x])
            if not len(x_items) or not len(own_items):
                continue
            distances = _distances([read(n) for n in x_items.tolist()], [read(n) for n in own_items.tolist()])
            a_group_of = np.array([index for index, _ in block.x])
            wrong, triples = count_errors(distances, x_items, x_group, a_group_of, own_items, own_group)

            # Any item tells its group's phone and speaker.
            x_groups, b_groups = triples.nonzero()
            x = np.array([group[0] for _, group in block.x])[x_groups]
            b = np.array([group[0] for group in block.own])[b_groups]
            is_across = self.speaker[x] != self.speaker[b]
            errors = wrong[x_groups, b_groups] / triples[x_groups, b_groups]
            cells.append(np.column_stack([is_across, self.phone[x], self.phone[b], self.speaker[b], errors]))
        return np.concatenate(cells)


def _readable(store: FrameStore, groups: list[Group]) -> tuple[np.ndarray, np.ndarray]:
    """The items whose audio could be read, and the index of each one's group."""
    items = np.array([item for group in groups for item in group])
    indices = np.array([index for index, group in enumerate(groups) for _ in group])
    is_readable = store.has(items)
    return items[is_readable], indices[is_readable]


def _distances(rows: list[Frames], columns: list[Frames]) -> np.ndarray:
    """A few rows at a time, so that memory is bounded."""
    from cpc_speech.validation.abx.dtw import dtw_distances

    longest_row = max(len(item.distinct) for item in rows)
    column_frames = sum(len(item.distinct) for item in columns)
    size = 1 + FRAME_PAIRS_AT_ONCE // (longest_row * column_frames)
    return np.concatenate([dtw_distances(rows[at : at + size], columns) for at in range(0, len(rows), size)])


def _scores_of_cells(cells: np.ndarray) -> dict[str, Score]:
    by_speaker = _mean_errors(cells, key_columns=4)
    rows_of = {name: by_speaker[by_speaker[:, 0] == number] for number, name in enumerate(CONDITIONS)}
    return {condition: _score_of_condition(rows) for condition, rows in rows_of.items() if len(rows)}


def _score_of_condition(rows: np.ndarray) -> Score:
    """From each speaker's error on each pair of phones."""
    _, pair = np.unique(rows[:, 1:3], axis=0, return_inverse=True)
    speakers, speaker = np.unique(rows[:, 3], return_inverse=True)

    def error(weights: np.ndarray) -> float:
        counts = np.bincount(pair, weights[speaker])
        sums = np.bincount(pair, weights[speaker] * rows[:, 4])
        return float(np.mean(sums[counts > 0] / counts[counts > 0]))

    return with_interval(error, len(speakers))


def _mean_errors(cells: np.ndarray, key_columns: int) -> np.ndarray:
    """Each distinct value of the first columns, followed by the mean of the last column over its rows."""
    keys = cells[:, :key_columns].astype(int)
    flat_keys = np.ravel_multi_index(tuple(keys.T), keys.max(0) + 1)  # far quicker to sort than rows
    _, first, group = np.unique(flat_keys, return_index=True, return_inverse=True)
    means = np.bincount(group, cells[:, -1]) / np.bincount(group)
    return np.column_stack([keys[first], means])
