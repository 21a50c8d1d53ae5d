"""Discrete units: k-means on features, and how well they match phones."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cpc_speech.configs.commands import UnitsSettings
from cpc_speech.data.corpus import Corpus
from cpc_speech.data.phones import UNLABELLED, Alignments
from cpc_speech.data.silence import silent_frames_of
from cpc_speech.data.system.files import atomic, write_atomically
from cpc_speech.data.system.locks import writing_to
from cpc_speech.data.table import Table
from cpc_speech.model.audio import AudioError
from cpc_speech.model.clustering import kmeans, nearest
from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import FRAME, FRAMES_PER_SECOND
from cpc_speech.validation.sources.base import FeatureSource, pick_frames, sampled_frames

ROUNDS = 20  # of k-means
MIN_UTTERANCES = 200  # to sample frames from, so that long recordings give more than a few voices


def _standardised(blocks: Iterator[np.ndarray], silent: np.ndarray) -> Iterator[np.ndarray]:
    """By the utterance's mean and deviation outside digital silence, so that padding changes neither."""
    frames = np.concatenate([*blocks])
    sounding = frames if silent.all() else frames[~silent]
    if len(sounding):
        frames = (frames - sounding.mean(0)) / (sounding.std(0) + 1e-5)
    yield frames


def _utterances_to_fit_on(corpus: Corpus, max_frames: int, seed: int) -> tuple[Table, list[np.ndarray]]:
    """Random utterances, no more than are needed, and which frames of each are digital silence."""
    table = corpus.table
    silent_by_row = {}
    sounding_frames = 0
    for row in np.random.default_rng(seed).permutation(len(table)).tolist():
        try:
            silent = silent_frames_of(table, row)
        except AudioError as error:
            corpus.bad_files.add({table.file[row]: error.reason})
            continue
        if not silent.all():
            silent_by_row[row] = silent
            sounding_frames += int(np.count_nonzero(~silent))
        if sounding_frames >= max_frames and len(silent_by_row) >= MIN_UTTERANCES:
            break
    return table[np.array(list(silent_by_row), int)], list(silent_by_row.values())


def fit_codebook(source: FeatureSource, corpus: Corpus, settings: UnitsSettings, seed: int) -> np.ndarray:
    """k-means on a sample of frames. Digital silence is left out, since its features are rounding noise."""
    table, silent = _utterances_to_fit_on(corpus, settings.max_frames, seed)
    sounding = [np.flatnonzero(~frames) for frames in silent]
    counts = np.array([len(frames) for frames in sounding], int)
    available = min(int(counts.sum()), settings.max_frames)
    if available < settings.clusters:
        raise InputError(
            f"units.clusters={settings.clusters} is more than the {available} frames to fit on, "
            "not counting digital silence"
        )
    # Sample as if each utterance held its sounding frames only.
    chosen = sampled_frames(replace(table, end=table.start + FRAME * counts), settings.max_frames)

    def pick(row: int, blocks: Iterator[np.ndarray]) -> np.ndarray:
        if settings.standardise:
            blocks = _standardised(blocks, silent[row])
        return pick_frames(blocks, sounding[row][chosen[row]])[0]

    picked = dict(source.map(pick, table, corpus.bad_files))
    sample = np.concatenate([picked[row] for row in sorted(picked)])
    return kmeans(torch.from_numpy(sample), settings.clusters, ROUNDS, seed).numpy()


def _summary_in(folder: Path) -> dict[str, Any]:
    """The folder's units.json, or nothing if that is absent or damaged."""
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


def _check_same_units(out: Path, centroids: np.ndarray, fingerprint: str) -> None:
    """A folder that holds units may be written again only with the same ones."""
    stored = np.load(out / "centroids.npy")
    same_codebook = stored.shape == centroids.shape and np.allclose(stored, centroids, atol=1e-4)
    same_corpus = _summary_in(out).get("corpus", fingerprint) == fingerprint
    if not (same_codebook and same_corpus):
        raise InputError(f"{out} holds another codebook, or another corpus's units: choose another out")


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
        stored = out / "centroids.npy"
        if stored.exists():
            _check_same_units(out, centroids, fingerprint)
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
    """Write units.txt, and return the scores."""

    def quantise(row: int, blocks: Iterator[np.ndarray]) -> np.ndarray:
        if settings.standardise:
            blocks = _standardised(blocks, silent_frames_of(corpus.table, row))
        return np.concatenate([nearest(torch.from_numpy(block), centroids).numpy() for block in blocks])

    frames = 0
    unit_counts = np.zeros(len(centroids), int)  # as written, so after any merging
    unit_phone_counts = np.zeros((len(centroids), len(phones.names) if phones else 0))
    with atomic(out / "units.txt") as lines:
        for row, units in source.map(quantise, corpus.table, corpus.bad_files):
            name = corpus.table.id[row]
            columns = _merge_repeats(units) if settings.merge else [units]
            cells = [" ".join(map(str, column.tolist())) for column in columns]
            lines.write("\t".join([name, *cells]).encode() + b"\n")
            frames += len(units)
            unit_counts += np.bincount(columns[0], minlength=len(centroids))
            if phones:
                labels = phones.frames(name, len(units))
                labelled = labels != UNLABELLED
                np.add.at(unit_phone_counts, (units[labelled], labels[labelled]), 1)
    bitrate = _entropy(unit_counts) * int(unit_counts.sum()) * FRAMES_PER_SECOND / max(1, frames)
    scores = {"bitrate": bitrate, "frames": frames}
    if unit_phone_counts.any():
        scores |= phone_agreement(unit_phone_counts)
    return scores


def _merge_repeats(units: np.ndarray) -> list[np.ndarray]:
    """The unit of each run of equal ones, and its duration in frames."""
    starts = np.flatnonzero(np.diff(units, prepend=-1))
    return [units[starts], np.diff(starts, append=len(units))]


def _entropy(counts: np.ndarray) -> float:
    shares = counts[counts > 0] / counts.sum()
    return float(-(shares * np.log2(shares)).sum())


def phone_agreement(counts: np.ndarray) -> dict[str, float]:
    """From frames counted by `[unit, phone]`, as in HuBERT (Hsu et al. 2021)."""
    phone_entropy = _entropy(counts.sum(0))
    mutual_information = phone_entropy + _entropy(counts.sum(1)) - _entropy(counts)
    return {
        "phone_purity": float(counts.max(1).sum() / counts.sum()),
        "phone_normalised_mutual_information": mutual_information / phone_entropy if phone_entropy else 0.0,
    }
