"""Discrete units: k-means on features, and how well they match phones."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cpc_speech.configs.schema import UnitsSettings
from cpc_speech.data.corpus import Corpus
from cpc_speech.data.files import atomic, write_atomically
from cpc_speech.data.locks import writing_to
from cpc_speech.data.phones import UNLABELLED, Alignments
from cpc_speech.model.clustering import kmeans, nearest
from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import FRAME, FRAMES_PER_SECOND
from cpc_speech.validation.sources.base import FeatureSource, pick_frames, sampled_frames
from cpc_speech.validation.sources.baselines import standardise

ROUNDS = 20
LEAST_UTTERANCES = 200  # to sample frames from, so that long recordings give more than a few voices


def _prepared(blocks: Iterator[np.ndarray], settings: UnitsSettings) -> Iterator[np.ndarray]:
    return iter([standardise(np.concatenate([*blocks]))]) if settings.standardise else blocks


def fit_codebook(source: FeatureSource, corpus: Corpus, settings: UnitsSettings, seed: int) -> np.ndarray:
    """On frames from random utterances, of which no more are read than needed."""
    order = np.random.default_rng(seed).permutation(len(corpus.table))
    enough = np.searchsorted((corpus.table.length[order] // FRAME).cumsum(), settings.max_frames) + 1
    table = corpus.table[order[: max(int(enough), LEAST_UTTERANCES)]]
    wanted = sampled_frames(table, settings.max_frames)
    if (available := sum(map(len, wanted))) < settings.clusters:
        raise InputError(f"units.clusters={settings.clusters} is more than the {available} frames to fit on")
    picked = source.map(
        lambda row, b: pick_frames(_prepared(b, settings), wanted[row])[0], table, corpus.bad_files
    )
    sample = np.concatenate([frames for _, frames in sorted(picked, key=lambda pair: pair[0])])
    return kmeans(torch.from_numpy(sample), settings.clusters, ROUNDS, seed).numpy()


def _summary_in(folder: Path) -> dict[str, Any]:
    try:
        summary = json.loads((folder / "units.json").read_bytes())
        return summary | {"sha256": summary["model"]["sha256"]}
    except (OSError, ValueError, TypeError, KeyError):
        return {}


def read_codebook(path: Path, source: FeatureSource, settings: UnitsSettings) -> np.ndarray:
    path = path / "centroids.npy" if path.is_dir() else path
    try:
        centroids = np.asarray(np.load(path), np.float32)
    except (ValueError, EOFError, TypeError):
        raise InputError(f"units.codebook {path} is not a .npy file of centroids") from None
    if centroids.shape[1:] != (source.dim,) or not len(centroids) or not np.isfinite(centroids).all():
        raise InputError(f"{path} has shape {centroids.shape}: expected finite [units, {source.dim}]")
    fitted = _summary_in(path.parent) if path.name == "centroids.npy" else {}
    if fitted.get("standardise", settings.standardise) != settings.standardise:
        raise InputError(f"{path} was fitted with units.standardise={fitted['standardise']}: set the same")
    # Stored features are known by their files, so another folder of them may well be the same model's.
    is_known = fitted and not (source.identity.get("stored") or fitted["model"].get("stored"))
    if is_known and any(fitted.get(key) != source.identity[key] for key in ("sha256", "layer")):
        raise InputError(f"{path} was fitted on another model or layer, which units.json beside it names")
    return centroids


def write_units(
    source: FeatureSource,
    corpus: Corpus,
    folder: str | Path,
    phones: Alignments | None = None,
    settings: UnitsSettings | None = None,
    seed: int = 0,
) -> dict[str, float]:
    """Returns the bitrate, and how well the units agree with the phones if those are given."""
    settings = settings or UnitsSettings()
    out = Path(folder)
    with writing_to(out):
        if settings.codebook:
            centroids = read_codebook(Path(settings.codebook), source, settings)
        else:
            centroids = fit_codebook(source, corpus, settings, seed)
        fingerprint = corpus.table.fingerprint()
        if (stored := out / "centroids.npy").exists():
            same = np.load(stored).shape == centroids.shape and np.allclose(
                np.load(stored), centroids, atol=1e-4
            )
            if not same or _summary_in(out).get("corpus", fingerprint) != fingerprint:
                raise InputError(
                    f"{out} holds another codebook, or another corpus's units: choose another out"
                )
        scores = _write_lines(source, corpus, out, torch.from_numpy(centroids), phones, settings)
        if not stored.exists():
            with atomic(stored) as npy:
                np.save(npy, centroids)
        summary = {"model": source.identity, "layer": source.identity["layer"], "corpus": fingerprint}
        summary |= settings.model_dump() | {"clusters": len(centroids)} | scores
        write_atomically(out / "units.json", json.dumps(summary, indent=2).encode())
    return scores


def _write_lines(
    source: FeatureSource,
    corpus: Corpus,
    out: Path,
    centroids: torch.Tensor,
    phones: Alignments | None,
    settings: UnitsSettings,
) -> dict[str, float]:
    def quantise(row: int, blocks: Iterator[np.ndarray]) -> np.ndarray:
        return np.concatenate(
            [nearest(torch.from_numpy(x), centroids).numpy() for x in _prepared(blocks, settings)]
        )

    used, frames = np.zeros(len(centroids), int), 0
    counts = np.zeros((len(centroids), len(phones.names) if phones else 0))
    with atomic(out / "units.txt") as lines:
        for row, units in source.map(quantise, corpus.table, corpus.bad_files):
            name, columns, frames = corpus.table.id[row], [units], frames + len(units)
            if settings.merge:
                starts = np.flatnonzero(np.diff(units, prepend=-1))
                columns = [units[starts], np.diff(starts, append=len(units))]
            lines.write(
                "\t".join([name, *(" ".join(map(str, c.tolist())) for c in columns)]).encode() + b"\n"
            )
            used += np.bincount(columns[0], minlength=len(used))
            if phones:
                labels = phones.frames(name, len(units))
                np.add.at(counts, (units[labels != UNLABELLED], labels[labels != UNLABELLED]), 1)
    bitrate = _entropy(used) * int(used.sum()) * FRAMES_PER_SECOND / max(1, frames)
    return {"bitrate": bitrate, "frames": frames} | (phone_agreement(counts) if counts.any() else {})


def _entropy(counts: np.ndarray) -> float:
    shares = counts[counts > 0] / counts.sum()
    return float(-(shares * np.log2(shares)).sum())


def phone_agreement(counts: np.ndarray) -> dict[str, float]:
    """From frames counted by `[unit, phone]`, as in HuBERT (Hsu et al. 2021)."""
    phones = _entropy(counts.sum(0))
    shared = phones + _entropy(counts.sum(1)) - _entropy(counts)
    return {
        "phone_purity": float(counts.max(1).sum() / counts.sum()),
        "phone_normalised_mutual_information": shared / phones if phones else 0.0,
    }
