"""The linear classifier behind every probe."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

ITERATIONS = 50
RIDGE = 1e-4


def whitener(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and matrix that decorrelate the rows of `x`, so that L-BFGS needs few steps."""
    mean = x.mean(0)
    centred = x - mean
    covariance = (centred.T @ centred).double() / max(1, len(x) - 1)
    scale = 1 / (covariance.diagonal().sqrt() + 1e-6)
    variances, axes = torch.linalg.eigh(covariance * scale * scale[:, None])
    return mean, (scale[:, None] * axes / (variances.clamp(min=0) + 1e-3).sqrt()).float()


def classify(train: np.ndarray, labels: np.ndarray, test: np.ndarray) -> np.ndarray:
    """Fit multinomial logistic regression on `train` and return its labels for `test`."""
    classes, numbers = np.unique(labels, return_inverse=True)
    x, y = torch.from_numpy(train), torch.from_numpy(numbers)
    mean, matrix = whitener(x)
    x = (x - mean) @ matrix
    weight = torch.zeros(len(classes), x.shape[1], requires_grad=True)
    bias = torch.zeros(len(classes), 1, requires_grad=True)
    optimiser = torch.optim.LBFGS([weight, bias], max_iter=ITERATIONS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = F.cross_entropy(torch.addmm(bias, weight, x.T)[None], y[None]) + RIDGE * weight.square().sum()
        value.backward()
        return value.detach()

    optimiser.step(loss)
    with torch.no_grad():
        return classes[((torch.from_numpy(test) - mean) @ (matrix @ weight.T) + bias.T).argmax(1).numpy()]
