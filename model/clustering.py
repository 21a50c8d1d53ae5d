"""k-means, on any device."""

import torch
from torch import Tensor

CELLS_AT_ONCE = 4_000_000


def nearest(x: Tensor, centroids: Tensor) -> Tensor:
    lengths, rows = centroids.square().sum(1), max(1, CELLS_AT_ONCE // len(centroids))
    return torch.cat([torch.addmm(lengths, part, centroids.T, alpha=-2).min(1)[1] for part in x.split(rows)])


def kmeans(x: Tensor, clusters: int, rounds: int, seed: int = 0) -> Tensor:
    """Lloyd's algorithm from random rows. A cluster that is left empty stays where it was."""
    order = torch.randperm(max(len(x), clusters), generator=torch.Generator().manual_seed(seed))
    centroids = x[order[:clusters].to(x.device) % len(x)]
    for _ in range(rounds):
        labels = nearest(x, centroids)
        counts = torch.bincount(labels, minlength=clusters)[:, None]
        sums = torch.zeros_like(centroids).index_add_(0, labels, x)
        centroids = torch.where(counts > 0, sums / counts.clamp(min=1), centroids)
    return centroids
