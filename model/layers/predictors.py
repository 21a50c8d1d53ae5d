"""Predictors: contexts `[batch, time, dim]` to predictions `[batch, steps, time, target_dim]`."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpc_speech.model.errors import InputError
from cpc_speech.model.layers.blocks import Block, layer_norm
from cpc_speech.model.layers.dropout import dropout
from cpc_speech.model.layers.products import Linear
from cpc_speech.model.objectives.settings import LossSettings
from cpc_speech.model.settings import HEADS


class LinearPredictor(nn.Module):
    """The paper's W_k, all in one product."""

    def __init__(self, dim: int, target_dim: int, settings: LossSettings) -> None:
        super().__init__()
        self.steps = settings.steps
        self.rate = 0.0 if "transformer" in settings.predictor else settings.dropout
        self.maps = Linear(dim, settings.steps * target_dim, bias=False)

    def forward(self, context: Tensor) -> Tensor:
        predictions = self.maps(dropout(context, self.rate, self.training))
        return predictions.unflatten(2, (self.steps, -1)).transpose(1, 2)


class ConvolutionPredictor(nn.Module):
    """One causal block before the linear maps, so that the context need not bend to the task."""

    def __init__(self, dim: int, target_dim: int, settings: LossSettings) -> None:
        super().__init__()
        self.block = Block(dim, number=2)
        self.maps = LinearPredictor(dim, target_dim, settings)

    def forward(self, context: Tensor) -> Tensor:
        padded = F.pad(context, (0, 0, 2 * self.block.dilation, 0))
        return self.maps(layer_norm(context + self.block(padded)))


class Stacked(nn.Module):
    """Several layers in one: the first axis of each parameter counts them, so none is a single matrix."""


class StackedLinear(Stacked):
    """`count` linear layers, applied to `[count, rows, inputs]` in one batched product."""

    def __init__(self, count: int, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__()
        bound = 1 / math.sqrt(inputs)
        self.weight = nn.Parameter(torch.empty(count, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(count, 1, outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight if self.bias is None else torch.baddbmm(self.bias, x, self.weight)


class StackedNorm(Stacked):
    def __init__(self, count: int, dim: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(count, 1, dim))
        self.bias = nn.Parameter(torch.zeros(count, 1, dim))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.bias.to(x.dtype), F.layer_norm(x, x.shape[-1:]), self.gain.to(x.dtype))


def _relative_scores(query: Tensor, positions: Tensor) -> Tensor:
    """Each query's product with the vector of its distance to each earlier key (Huang et al. 2018).

    `positions` is `[layers, width, distances]`, farthest first. The farthest stands for all beyond it.
    """
    time = query.shape[1]
    layers, width, known = positions.shape
    columns = torch.arange(known - time, known + 1, device=query.device).clamp(0, known - 1)
    products = (query.view(layers, -1, width) @ positions[..., columns]).view(len(query), -1)
    # Rows that are one column too long slip by one each when they are read as a square.
    return products[:, time - 1 : -1].unflatten(1, (time, time))


def _causal_attention(
    query: Tensor, key: Tensor, value: Tensor, rate: float, positions: Tensor | None
) -> Tensor:
    if positions is None and not (query.is_cpu and rate):  # with dropout, the CPU has no fused kernel
        return F.scaled_dot_product_attention(query, key, value, dropout_p=rate, is_causal=True)
    shape = query.shape
    time, width = shape[2:]
    query = query.flatten(0, 1)
    bias = query.new_full((time, time), -torch.inf).triu(1)
    if positions is not None:
        bias = bias + _relative_scores(query, positions * width**-0.5)
    scores = torch.baddbmm(bias, query, key.flatten(0, 1).mT, alpha=width**-0.5)
    return (dropout(scores.softmax(2), rate) @ value.flatten(0, 1)).view(shape)


class StackedTransformerLayer(Stacked):
    """`count` causal transformer layers on one input. Returns `[count, batch * time, dim]`.

    With relative positions they are CPC_audio's, with no bias in the attention and no dropout on its sums.
    """

    def __init__(self, count: int, dim: int, settings: LossSettings) -> None:
        super().__init__()
        if dim % HEADS:
            raise InputError(f"a transformer predictor needs a context whose width is a multiple of {HEADS}")
        self.count = count
        self.rate = settings.dropout
        stock = not settings.positions
        width = dim // HEADS
        self.qkv = StackedLinear(count, dim, 3 * dim, bias=stock)
        self.output = StackedLinear(count, dim, dim, bias=stock)
        vectors = torch.empty(count, width, settings.positions).uniform_(-(width**-0.5), width**-0.5)
        self.positions = None if stock else nn.Parameter(vectors)
        self.expand = StackedLinear(count, dim, settings.feedforward)
        self.contract = StackedLinear(count, settings.feedforward, dim)
        self.norm1 = StackedNorm(count, dim)
        self.norm2 = StackedNorm(count, dim)

    def forward(self, context: Tensor) -> Tensor:
        _, time, dim = context.shape
        rate = self.rate if self.training else 0.0
        x = context.flatten(0, 1).expand(self.count, -1, -1)
        query, key, value = self.qkv(x).view(-1, time, 3, HEADS, dim // HEADS).permute(2, 0, 3, 1, 4)
        attended = _causal_attention(query, key, value, rate, self.positions).transpose(1, 2).reshape(x.shape)
        residual_rate = rate if self.positions is None else 0.0
        x = self.norm1(x + dropout(self.output(attended), residual_rate))
        fed = self.contract(dropout(self.expand(x).relu_(), rate))
        return self.norm2(x + dropout(fed, residual_rate))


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
    "convolution": ConvolutionPredictor,
    "transformer": TransformerPredictor,
    "shared_transformer": SharedTransformerPredictor,
}
