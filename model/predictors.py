"""Predictors: contexts `[batch, time, dim]` to guesses `[batch, steps, time, target_dim]`."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .dropout import DroppedReluProduct, dropout
from .errors import InputError
from .settings import HEADS, LossSettings


class LinearPredictor(nn.Module):
    """The paper's W_k, all in one product."""

    def __init__(self, dim: int, target_dim: int, settings: LossSettings) -> None:
        super().__init__()
        self.steps, self.rate = settings.steps, settings.dropout if settings.predictor == "linear" else 0.0
        self.maps = nn.Linear(dim, settings.steps * target_dim, bias=False)

    def forward(self, context: Tensor) -> Tensor:
        guesses = self.maps(dropout(context, self.rate * self.training))
        return guesses.unflatten(2, (self.steps, -1)).transpose(1, 2)


class StackedLinear(nn.Module):
    """`count` linear layers, applied to `[count, rows, inputs]` in one batched product."""

    def __init__(self, count: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(inputs)
        self.weight = nn.Parameter(torch.empty(count, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(count, 1, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


class StackedNorm(nn.Module):
    def __init__(self, count: int, dim: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(count, 1, dim))
        self.bias = nn.Parameter(torch.zeros(count, 1, dim))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.bias.to(x.dtype), F.layer_norm(x, x.shape[-1:]), self.gain.to(x.dtype))


def _causal_attention(query: Tensor, key: Tensor, value: Tensor, rate: float) -> Tensor:
    if not (query.is_cpu and rate):  # with dropout, the CPU has no fused kernel
        return F.scaled_dot_product_attention(query, key, value, dropout_p=rate, is_causal=True)
    time, width = query.shape[2:]
    future = query.new_full((time, time), -torch.inf).triu(1)
    scores = torch.baddbmm(future, query.flatten(0, 1), key.flatten(0, 1).mT, alpha=width**-0.5)
    return (dropout(scores.softmax(2), rate) @ value.flatten(0, 1)).view(query.shape)


class StackedTransformerLayer(nn.Module):
    """`count` causal `nn.TransformerEncoderLayer`s on one input. Returns `[count, batch * time, dim]`."""

    def __init__(self, count: int, dim: int, settings: LossSettings) -> None:
        super().__init__()
        if dim % HEADS:
            raise InputError(f"a transformer predictor needs a context whose width is a multiple of {HEADS}")
        self.count, self.rate = count, settings.dropout
        self.qkv, self.output = StackedLinear(count, dim, 3 * dim), StackedLinear(count, dim, dim)
        self.expand = StackedLinear(count, dim, settings.feedforward)
        self.contract = StackedLinear(count, settings.feedforward, dim)
        self.norm1, self.norm2 = StackedNorm(count, dim), StackedNorm(count, dim)

    def forward(self, context: Tensor) -> Tensor:
        _, time, dim = context.shape
        rate = self.rate if self.training else 0.0
        x = context.flatten(0, 1).expand(self.count, -1, -1)
        query, key, value = self.qkv(x).view(-1, time, 3, HEADS, dim // HEADS).permute(2, 0, 3, 1, 4)
        attended = _causal_attention(query, key, value, rate).transpose(1, 2).reshape(x.shape)
        x = self.norm1(x + dropout(self.output(attended), rate))
        fed = DroppedReluProduct.apply(self.expand(x), self.contract.weight, rate)
        return self.norm2(x + dropout(fed + self.contract.bias.to(fed.dtype), rate))


class TransformerPredictor(nn.Module):
    """One transformer layer per step (Rivière et al. 2020)."""

    def __init__(self, dim: int, target_dim: int, settings: LossSettings) -> None:
        super().__init__()
        self.layers = StackedTransformerLayer(settings.steps, dim, settings)
        self.project = nn.Identity() if dim == target_dim else StackedLinear(settings.steps, dim, target_dim)

    def forward(self, context: Tensor) -> Tensor:
        return self.project(self.layers(context)).unflatten(1, context.shape[:2]).transpose(0, 1)


class SharedTransformerPredictor(nn.Module):
    """One transformer layer for all steps, then a linear map for each."""

    def __init__(self, dim: int, target_dim: int, settings: LossSettings) -> None:
        super().__init__()
        self.layer = StackedTransformerLayer(1, dim, settings)
        self.maps = LinearPredictor(dim, target_dim, settings)

    def forward(self, context: Tensor) -> Tensor:
        return self.maps(self.layer(context).view(context.shape))


PREDICTORS = {
    "linear": LinearPredictor,
    "transformer": TransformerPredictor,
    "shared_transformer": SharedTransformerPredictor,
}
