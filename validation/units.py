"""Discrete units: k-means on features, and how well they match phones."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.stats import entropy
from sklearn.cluster import MiniBatchKMeans

from cpc_speech.configs.schema import UnitsSettings
from cpc_speech.data.corpus import Corpus
from cpc_speech.model.errors import InputError
from cpc_speech.model.features import Extractor
from cpc_speech.model.settings import Layer
from cpc_speech.validation.features import map_features, pick_frames, sampled_frames


class Quantiser:
    """Fits on a sample of the corpus's frames, then labels all of them in a second pass."""

    def __init__(
        self, extractor: Extractor, layer: Layer, corpus: Corpus, settings: UnitsSettings, seed: int
    ) -> None:
        self.source = extractor, layer, corpus.table, corpus.bad_files
        wanted = sampled_frames(corpus.table, settings.max_frames)
        if (available := sum(map(len, wanted))) < settings.clusters:
            raise InputError(
                f"units.clusters={settings.clusters} is more than the {available} frames to fit on"
            )
        self.scales: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        sample = []
        for row, (frames, mean, deviation) in map_features(
            lambda r, b: pick_frames(b, wanted[r]), *self.source
        ):
            if settings.standardise:
                self.scales[row] = mean, deviation + 1e-5
            sample.append(self._scaled(row, frames))
        kmeans = MiniBatchKMeans(
            settings.clusters, batch_size=4096, n_init=3, random_state=seed, compute_labels=False
        )
        self.centroids = kmeans.fit(np.concatenate(sample)).cluster_centers_

    def _scaled(self, row: int, frames: np.ndarray) -> np.ndarray:
        return (frames - self.scales[row][0]) / self.scales[row][1] if row in self.scales else frames

    def units(self) -> Iterator[tuple[int, np.ndarray]]:
        centroids = torch.from_numpy(self.centroids)
        lengths = centroids.square().sum(1)

        def nearest(row: int, blocks: Iterator[np.ndarray]) -> np.ndarray:
            frames = (torch.from_numpy(self._scaled(row, block)) for block in blocks)
            return torch.cat(
                [torch.addmm(lengths, x, centroids.T, alpha=-2).argmin(1) for x in frames]
            ).numpy()

        return map_features(nearest, *self.source)


def phone_agreement(counts: np.ndarray) -> dict[str, float]:
    """From frames counted by `[unit, phone]`, as in HuBERT (Hsu et al. 2021)."""
    phones, units = entropy(counts.sum(0)), entropy(counts.sum(1))
    shared = phones + units - entropy(counts.ravel())
    return {
        "phone_purity": float(counts.max(1).sum() / counts.sum()),
        "phone_normalised_mutual_information": float(shared / phones) if phones else 0.0,
    }
