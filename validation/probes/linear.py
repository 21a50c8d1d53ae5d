"""The linear classifier behind every probe. Its memory does not grow with frames times classes."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm

ITERATIONS = 50
RIDGE = 1e-4
SCORES_AT_ONCE = 500_000
HISTORY_WEIGHTS = 20_000_000  # L-BFGS keeps two copies of the weights for each step that it remembers


def whitener(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and matrix that decorrelate the rows of `x`, so that L-BFGS needs few steps."""
    mean = x.mean(0)
    covariance = torch.stack([((c := part - mean).T @ c).double() for part in x.split(8192)]).sum(0) / max(
        1, len(x) - 1
    )
    scale = 1 / (covariance.diagonal().sqrt() + 1e-6)
    variances, axes = torch.linalg.eigh(covariance * scale * scale[:, None])
    return mean, (scale[:, None] * axes / (variances.clamp(min=0) + 1e-3).sqrt()).float()


def classify(train: np.ndarray, labels: np.ndarray, test: np.ndarray) -> np.ndarray:
    """Fit multinomial logistic regression on `train` and return its labels for `test`."""
    classes, numbers = np.unique(labels, return_inverse=True)
    mean, matrix = whitener(torch.from_numpy(train))
    rows = max(512, min(4096, SCORES_AT_ONCE // len(classes)))

    def whitened(x: np.ndarray) -> list[Tensor]:
        return [F.pad((part - mean) @ matrix, (0, 1), value=1) for part in torch.from_numpy(x).split(rows)]

    parts = list(zip(whitened(train), torch.from_numpy(numbers)[None].split(rows, 1), strict=True))
    weight = torch.zeros(len(classes), train.shape[1] + 1)  # the bias is its last column
    history = max(5, HISTORY_WEIGHTS // weight.numel())
    optimiser = torch.optim.LBFGS(
        [weight], max_iter=ITERATIONS, history_size=history, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        weight.grad = 2 * RIDGE * F.pad(weight[:, :-1], (0, 1))
        value = RIDGE * weight[:, :-1].square().sum()
        for x, y in parts:
            errors = (weight @ x.T).softmax(0)
            right = errors.gather(0, y)
            value -= right.clamp(min=1e-30).log().sum() / len(train)
            weight.grad.addmm_(errors.scatter_(0, y, right - 1), x, alpha=1 / len(train))
        bar.update()
        return value

    with tqdm(desc="Fitting", total=ITERATIONS * 5 // 4, delay=3, disable=None, leave=False) as bar:
        optimiser.step(loss)
    return classes[torch.cat([(x @ weight.T).argmax(1) for x in whitened(test)]).numpy()]
