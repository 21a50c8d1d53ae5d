"""The linear classifier behind every probe. Its memory does not grow with frames times classes."""

from itertools import cycle

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm import trange

RIDGE = 1e-4
BATCH, EPOCHS, LEAST_STEPS = 512, 8, 1500
LEARNING_RATE, MOMENTUM = 0.7, 0.9


def whitener(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and matrix that decorrelate the rows of `x`, so that one learning rate suits any features."""
    mean = x.mean(0)
    covariance = torch.stack([((c := part - mean).T @ c).double() for part in x.split(8192)]).sum(0) / max(
        1, len(x) - 1
    )
    scale = 1 / (covariance.diagonal().sqrt() + 1e-6)
    variances, axes = torch.linalg.eigh(covariance * scale * scale[:, None])
    return mean, (scale[:, None] * axes / (variances.clamp(min=0) + 1e-3).sqrt()).float()


def classify(train: np.ndarray, labels: np.ndarray, test: np.ndarray) -> np.ndarray:
    """Fit multinomial logistic regression on `train`, by SGD, and return its labels for `test`."""
    classes, numbers = np.unique(labels, return_inverse=True)
    mean, matrix = whitener(torch.from_numpy(train))

    def whitened(x: np.ndarray) -> Tensor:
        return F.pad((torch.from_numpy(x) - mean) @ matrix, (0, 1), value=1)

    batches = np.array_split(np.random.default_rng(0).permutation(len(train)), -(-len(train) // BATCH))
    parts = [(whitened(train[rows]), torch.from_numpy(numbers[rows])[None]) for rows in batches]
    weight, velocity = torch.zeros(2, len(classes), train.shape[1] + 1)  # the bias is the last column
    steps = max(EPOCHS * len(parts), LEAST_STEPS)
    bar = trange(steps, desc="Fitting", delay=3, disable=None, leave=False)
    for step, (x, y) in zip(bar, cycle(parts)):
        errors = (weight @ x.T).softmax(0).scatter_(0, y, -1, reduce="add")
        velocity.addmm_(errors, x, beta=MOMENTUM, alpha=1 / len(x))
        velocity[:, :-1].add_(weight[:, :-1], alpha=2 * RIDGE)
        # The long tail of small steps averages the batches' noise away.
        weight.sub_(velocity, alpha=LEARNING_RATE * (1 - step / steps) ** 3)
    tested = np.array_split(test, -(-len(test) // BATCH))
    return classes[torch.cat([(whitened(x) @ weight.T).argmax(1) for x in tested]).numpy()]
