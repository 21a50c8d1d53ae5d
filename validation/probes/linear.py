"""The linear classifier behind every probe. Its memory does not grow with frames times classes."""

import math
from itertools import cycle

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm import trange

from cpc_speech.model.layers.products import linear, transposed_product

RIDGE = 1e-4
BATCH = 512
EPOCHS = 8
MIN_STEPS = 1500
LEARNING_RATE = 0.7
MOMENTUM = 0.9


def whitener(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and matrix that decorrelate the rows of `x`, so that one learning rate suits any features."""
    mean = x.mean(0)
    covariance = torch.zeros(x.shape[1], x.shape[1], dtype=torch.float64)
    for part in x.split(8192):  # so that `x` is never copied whole
        centred = part - mean
        covariance += transposed_product(centred, centred)
    covariance /= max(1, len(x) - 1)
    scale = 1 / (covariance.diagonal().sqrt() + 1e-6)
    variances, axes = torch.linalg.eigh(covariance * scale * scale[:, None])
    return mean, (scale[:, None] * axes / (variances.clamp(min=0) + 1e-3).sqrt()).float()


def classify(train: np.ndarray, labels: np.ndarray, test: np.ndarray) -> np.ndarray:
    """Fit multinomial logistic regression on `train`, by SGD, and return its labels for `test`."""
    classes, numbers = np.unique(labels, return_inverse=True)
    mean, matrix = whitener(torch.from_numpy(train))
    axes = matrix.T.contiguous()

    def whitened(x: np.ndarray) -> Tensor:
        """With a last column of ones, whose weight is the bias."""
        return F.pad(linear(torch.from_numpy(x) - mean, axes), (0, 1), value=1)

    shuffled = np.random.default_rng(0).permutation(len(train))
    batches = [(whitened(train[rows]), torch.from_numpy(numbers[rows])) for rows in _in_batches(shuffled)]
    weight = _fit(batches, len(classes))
    predictions = [(whitened(x) @ weight.T).argmax(1) for x in _in_batches(test)]
    return classes[torch.cat(predictions).numpy()]


def _in_batches(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, math.ceil(len(rows) / BATCH))


def _fit(batches: list[tuple[Tensor, Tensor]], classes: int) -> Tensor:
    """SGD with momentum. The gradient is written out by hand, and updated in place."""
    first_inputs, _ = batches[0]
    weight = torch.zeros(classes, first_inputs.shape[1])
    velocity = torch.zeros_like(weight)
    steps = max(EPOCHS * len(batches), MIN_STEPS)
    bar = trange(steps, desc="Fitting", delay=3, disable=None, leave=False)
    for step, (x, labels) in zip(bar, cycle(batches)):
        # The cross-entropy's gradient by the logits: the probabilities, less 1 at the true class.
        errors = (weight @ x.T).softmax(0)
        errors.scatter_(0, labels[None], -1, reduce="add")
        velocity.addmm_(errors, x, beta=MOMENTUM, alpha=1 / len(x))
        velocity[:, :-1].add_(weight[:, :-1], alpha=2 * RIDGE)  # the bias has no penalty
        # The long tail of small steps averages the batches' noise away.
        weight.sub_(velocity, alpha=LEARNING_RATE * (1 - step / steps) ** 3)
    return weight
