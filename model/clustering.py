"""k-means, on any device."""

import torch
from torch import Tensor

from cpc_speech.model.layers.products import linear

CELLS_AT_ONCE = 4_000_000


def nearest(x: Tensor, centroids: Tensor) -> Tensor:
    """The number of each row's nearest centroid."""
    squared_norms = centroids.square().sum(1)
    slopes = -2 * centroids
    labels = []
    for rows in x.split(max(1, CELLS_AT_ONCE // len(centroids))):
        # Squared distances, less each row's own norm, which is the same for all centroids.
        distances = linear(rows, slopes, squared_norms)
        labels.append(distances.min(1).indices)
    return torch.cat(labels)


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
