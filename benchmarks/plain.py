"""CPC written the ordinary way: stock layers, eager, float32, negatives copied for each step.

It is the baseline for speed and the oracle for the loss and its gradients, so it shares no
arithmetic with `model/`. Run alone, it prints the median seconds per step.
"""

import argparse
import statistics
import time

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchaudio.transforms import MelSpectrogram

from cpc_speech.configs.resolve import check, read_words
from cpc_speech.model.settings import LossSettings, ModelSettings


class PlainTransformerLayer(nn.Module):
    def __init__(self, dim: int, loss: LossSettings) -> None:
        super().__init__()
        stock = not loss.positions
        self.qkv, self.output = nn.Linear(dim, 3 * dim, stock), nn.Linear(dim, dim, stock)
        self.expand, self.contract = nn.Linear(dim, loss.feedforward), nn.Linear(loss.feedforward, dim)
        self.norm1, self.norm2 = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.positions = None if stock else nn.Parameter(torch.randn(dim // 8, loss.positions) / dim)
        self.drop, self.drop_sum = nn.Dropout(loss.dropout), nn.Dropout(loss.dropout * stock)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (y.unflatten(2, (8, -1)).transpose(1, 2) for y in self.qkv(x).chunk(3, 2))
        times = torch.arange(x.shape[1], device=x.device)
        ago, scores = times[:, None] - times, query @ key.mT
        if self.positions is not None:
            column = (self.positions.shape[1] - 1 - ago.clamp(min=0)).clamp(min=0)
            scores = scores + (query @ self.positions).gather(3, column.expand_as(scores))
        weights = (scores / query.shape[3] ** 0.5).masked_fill(ago < 0, -torch.inf).softmax(3)
        x = self.norm1(
            x + self.drop_sum(self.output((self.drop(weights) @ value).transpose(1, 2).flatten(2)))
        )
        return self.norm2(x + self.drop_sum(self.contract(self.drop(self.expand(x).relu()))))


class PlainBranch(nn.Module):
    def __init__(self, channels: int, model: ModelSettings, loss: LossSettings) -> None:
        super().__init__()
        self.model, self.loss, width = model, loss, model.width
        self.convs = nn.ModuleList()
        if model.uses_cepstra:
            angles = (
                torch.arange(model.cepstra)[:, None] * (torch.arange(channels) + 0.5) * torch.pi / channels
            )
            self.register_buffer("dct", F.normalize(angles.cos(), dim=1))
            channels = model.cepstra
        for stride in model.strides:
            self.convs.append(nn.Conv1d(channels, width, 2 * stride, stride, (stride + 1) // 2))
            channels = width
        self.convs.extend(nn.Conv1d(width, width, 1) for _ in range(model.frame_layers))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in self.convs if model.norm)
        dim = model.context_dim
        if model.context == "average":
            self.reduce = nn.Linear(width, dim)
        else:
            kind = {"gru": nn.GRU, "lstm": nn.LSTM}[model.context]
            self.rnn = kind(width, dim, model.context_layers, batch_first=True)
        self.project = nn.Linear(width, loss.target_dim) if loss.target_dim else nn.Identity()
        self.heads = nn.ModuleList(
            nn.Linear(dim, loss.target_dim or width, bias=False)
            if loss.predictor == "linear"
            else PlainTransformerLayer(dim, loss)
            for _ in range(loss.steps)
        )

    def forward(self, x: Tensor, chosen: Tensor | None) -> Tensor:
        """`chosen` gives each prediction's negatives, `[steps, batch, origins, negatives]`."""
        if self.model.uses_cepstra:
            x = self.dct @ x
        for index, conv in enumerate(self.convs):
            x = conv(x)[..., :-1] if conv.kernel_size == (2,) else conv(x)  # stride 1 pads one side only
            x = F.relu(self.norms[index](x.transpose(1, 2)).transpose(1, 2) if self.norms else x)
        z = x.transpose(1, 2)
        batch, steps, _ = z.shape
        if self.model.context == "average":
            ago = torch.arange(steps, device=z.device)[:, None] - torch.arange(steps, device=z.device)
            recent = ((ago >= 0) & (ago < self.model.span)).to(z.dtype)
            context = F.normalize(recent, p=1, dim=1) @ self.reduce(z)
        else:
            context = self.rnn(F.dropout(z, self.model.dropout, self.training))[0]
        targets, origins = self.project(z), steps - self.loss.steps - self.loss.offset
        context, flat = context[:, :origins], targets.reshape(batch * steps, -1)
        if self.loss.predictor == "linear":
            context = F.dropout(context, self.loss.dropout, self.training)
        if chosen is None:
            count = min(self.loss.negatives, steps - 1 if self.loss.negatives_from == "window" else len(flat))
            negatives = flat[torch.randint(len(flat), (batch, origins, count), device=z.device)]

        total = 0
        for step, head in enumerate(self.heads):
            prediction = head(context)
            positive = targets[:, 1 + self.loss.offset + step :][:, :origins]
            options = torch.cat(
                [positive.unsqueeze(2), negatives if chosen is None else flat[chosen[step]]], 2
            )
            scores = (options * prediction.unsqueeze(2)).sum(3) / self.loss.temperature
            total += (scores.logsumexp(2) - scores[..., 0]).mean()
        return total / len(self.heads)


class PlainCPC(nn.Module):
    def __init__(self, model: ModelSettings, loss: LossSettings) -> None:
        super().__init__()
        self.mel = MelSpectrogram(16000, 400, hop_length=160, n_mels=80, center=False)
        self.on_mels = model.frontend == "logmel"
        self.branches = nn.ModuleDict(
            {
                name: PlainBranch(80 if self.on_mels else 1, model.branches[name], settings)
                for name, settings in loss.branches(model).items()
            }
        )

    def forward(self, audio: Tensor, chosen: dict[str, Tensor] | None = None) -> Tensor:
        x = (self.mel(F.pad(audio, (120, 120))) + 1e-6).log() if self.on_mels else audio.unsqueeze(1)
        losses = [branch(x, chosen[name] if chosen else None) for name, branch in self.branches.items()]
        return sum(losses) / len(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="a recipe and settings, as after `with`")
    parser.add_argument("--compiled", action="store_true")
    options = parser.parse_args()
    config = check(read_words(options.words))
    half = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(config.precision)
    device = "cuda" if config.device == "cuda" else "cpu"
    model = PlainCPC(config.model, config.loss).to(device)
    if options.compiled:
        model.compile()
    optimiser = torch.optim.Adam(model.parameters(), config.learning_rate)
    seconds = []
    for _ in range(2 + (config.max_steps or 8)):
        audio = torch.randn(config.batch_size, config.data.window, device=device)
        began = time.perf_counter()
        optimiser.zero_grad()
        with torch.autocast(device, half, enabled=bool(half)):
            loss = model(audio)
        loss.backward()
        optimiser.step()
        float(loss.detach())  # waits for the device
        seconds.append(time.perf_counter() - began)
    print(statistics.median(seconds[2:]))


if __name__ == "__main__":
    main()
