"""Discrete units: k-means on features, and how well they match phones."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from cpc_speech.configs.schema import UnitsSettings
from cpc_speech.data.corpus import Corpus
from cpc_speech.data.files import atomic, write_atomically
from cpc_speech.data.locks import check_writable, exclusive
from cpc_speech.data.phones import UNLABELLED, Alignments
from cpc_speech.model.errors import InputError
from cpc_speech.validation.sources import FeatureSource, pick_frames, sampled_frames


class Quantiser:
    """Fits on a sample of the corpus's frames, then labels all of them in a second pass."""

    def __init__(self, source: FeatureSource, corpus: Corpus, settings: UnitsSettings, seed: int) -> None:
        from sklearn.cluster import MiniBatchKMeans  # slow to import

        self.map = partial(source.map, table=corpus.table, bad_files=corpus.bad_files)
        wanted = sampled_frames(corpus.table, settings.max_frames)
        if (available := sum(map(len, wanted))) < settings.clusters:
            raise InputError(
                f"units.clusters={settings.clusters} is more than the {available} frames to fit on"
            )
        self.scales: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        sample = []
        for row, (frames, mean, deviation) in self.map(lambda r, b: pick_frames(b, wanted[r])):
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

        return self.map(nearest)


def phone_agreement(counts: np.ndarray) -> dict[str, float]:
    """From frames counted by `[unit, phone]`, as in HuBERT (Hsu et al. 2021)."""
    from scipy.stats import entropy

    phones, units = entropy(counts.sum(0)), entropy(counts.sum(1))
    shared = phones + units - entropy(counts.ravel())
    return {
        "phone_purity": float(counts.max(1).sum() / counts.sum()),
        "phone_normalised_mutual_information": float(shared / phones) if phones else 0.0,
    }


def write_units(
    source: FeatureSource,
    corpus: Corpus,
    folder: str | Path,
    phones: Alignments | None = None,
    settings: UnitsSettings | None = None,
    seed: int = 0,
) -> dict[str, float]:
    """Returns how well they agree with the phones, if those are given."""
    settings = settings or UnitsSettings()
    check_writable(out := Path(folder), "out")
    with exclusive(out / ".lock-0", f"another command is writing to {out}"):
        quantiser = Quantiser(source, corpus, settings, seed)
        counts = np.zeros((settings.clusters, len(phones.names) if phones else 0))
        with atomic(out / "units.txt") as lines:
            for row, units in quantiser.units():
                name = corpus.table.id[row]
                lines.write(f"{name}\t{' '.join(map(str, units.tolist()))}\n".encode())
                if phones:
                    labels = phones.frames(name, len(units))
                    np.add.at(counts, (units[labels != UNLABELLED], labels[labels != UNLABELLED]), 1)
        with atomic(out / "centroids.npy") as npy:
            np.save(npy, quantiser.centroids)
        scores = phone_agreement(counts) if counts.any() else {}
        summary = {
            "model": source.identity,
            "layer": source.identity["layer"],
            **settings.model_dump(),
            **scores,
        }
        write_atomically(out / "units.json", json.dumps(summary, indent=2).encode())
    return scores
