"""CPC written the ordinary way: stock layers, and negatives copied for each predicted step.

It is the baseline for speed and the oracle for the loss and its gradients, so it shares no
arithmetic with `model/`. Run alone, it prints the median seconds per step:

    python -m benchmarks.plain paper precision=bf16 --compiled
"""

import argparse
import statistics
import time

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchaudio.transforms import MelSpectrogram

from cpc_speech.model.networks.settings import CPCSettings
from cpc_speech.model.objectives.settings import LossSettings
from cpc_speech.training.configuration import load_config

HEADS = 8
WARM_UP_STEPS = 2


class PlainTransformerLayer(nn.Module):
    def __init__(self, dim: int, loss: LossSettings) -> None:
        super().__init__()
        # With relative positions it is CPC_audio's layer, which has no biases here and less dropout.
        is_stock = not loss.positions
        self.qkv = nn.Linear(dim, 3 * dim, bias=is_stock)
        self.output = nn.Linear(dim, dim, bias=is_stock)
        self.expand = nn.Linear(dim, loss.feedforward)
        self.contract = nn.Linear(loss.feedforward, dim)
        self.norm1 = nn.LayerNorm(dim)
        self.norm2 = nn.LayerNorm(dim)
        self.positions = None if is_stock else nn.Parameter(torch.randn(dim // HEADS, loss.positions) / dim)
        self.dropout = nn.Dropout(loss.dropout)
        self.residual_dropout = nn.Dropout(loss.dropout if is_stock else 0)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm1(x + self.residual_dropout(self.attend(x)))
        hidden = self.dropout(self.expand(x).relu())
        return self.norm2(x + self.residual_dropout(self.contract(hidden)))

    def attend(self, x: Tensor) -> Tensor:
        query, key, value = (y.unflatten(2, (HEADS, -1)).transpose(1, 2) for y in self.qkv(x).chunk(3, 2))
        times = torch.arange(x.shape[1], device=x.device)
        ago = times[:, None] - times
        scores = query @ key.mT
        if self.positions is not None:
            column = (self.positions.shape[1] - 1 - ago.clamp(min=0)).clamp(min=0)
            scores = scores + (query @ self.positions).gather(3, column.expand_as(scores))
        weights = (scores / query.shape[3] ** 0.5).masked_fill(ago < 0, -torch.inf).softmax(3)
        attended = self.dropout(weights) @ value
        return self.output(attended.transpose(1, 2).flatten(2))


class PlainBranch(nn.Module):
    def __init__(self, channels: int, model: CPCSettings, loss: LossSettings) -> None:
        super().__init__()
        self.model = model
        self.loss = loss
        width = model.width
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
        # In three calls, since torch.compile skips a recurrent layer and the rest of its function.
        z = self.encode(x)
        return self.info_nce(z, self.summarise(z), chosen)

    def encode(self, x: Tensor) -> Tensor:
        if self.model.uses_cepstra:
            x = self.dct @ x
        for index, conv in enumerate(self.convs):
            x = conv(x)
            if conv.kernel_size == (2,):  # stride 1 pads one side only
                x = x[..., :-1]
            if self.norms:
                x = self.norms[index](x.mT).mT
            x = F.relu(x)
        return x.mT

    def summarise(self, z: Tensor) -> Tensor:
        if self.model.context == "average":
            times = torch.arange(z.shape[1], device=z.device)
            ago = times[:, None] - times
            recent = ((ago >= 0) & (ago < self.model.span)).to(z.dtype)
            return F.normalize(recent, p=1, dim=1) @ self.reduce(z)
        return self.rnn(F.dropout(z, self.model.dropout, self.training))[0]

    def info_nce(self, z: Tensor, context: Tensor, chosen: Tensor | None) -> Tensor:
        batch, frames, _ = z.shape
        origins = frames - self.loss.steps - self.loss.offset  # the frames that predictions are made from
        context = context[:, :origins]
        if self.loss.predictor == "linear":
            context = F.dropout(context, self.loss.dropout, self.training)
        targets = self.project(z)
        pool = targets.flatten(0, 1)
        if chosen is None:
            available = frames - 1 if self.loss.negatives_from == "window" else len(pool)
            count = min(self.loss.negatives, available)
            negatives = pool[torch.randint(len(pool), (batch, origins, count), device=z.device)]

        losses = []
        for step, head in enumerate(self.heads):
            if chosen is not None:
                negatives = pool[chosen[step]]
            ahead = 1 + self.loss.offset + step
            positive = targets[:, ahead : ahead + origins, None]
            candidates = torch.cat([positive, negatives], 2)
            scores = (candidates * head(context)[:, :, None]).sum(3) / self.loss.temperature
            losses.append(-scores.log_softmax(2)[..., 0].mean())
        return torch.stack(losses).mean()


class PlainCPC(nn.Module):
    def __init__(self, model: CPCSettings, loss: LossSettings) -> None:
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
        x = (self.mel(F.pad(audio, (120, 120))) + 1e-6).log() if self.on_mels else audio[:, None]
        losses = [branch(x, chosen[name] if chosen else None) for name, branch in self.branches.items()]
        return sum(losses) / len(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="a recipe and settings, as after `with`")
    parser.add_argument("--compiled", action="store_true")
    options = parser.parse_args()
    config = load_config(*options.words)
    half_precision = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(config.precision)
    device = "cuda" if config.device == "cuda" else "cpu"
    model = PlainCPC(config.model, config.loss).to(device)
    if options.compiled:
        model.compile()
    optimiser = torch.optim.Adam(model.parameters(), config.learning_rate)
    seconds = []
    for _ in range(WARM_UP_STEPS + (config.max_steps or 8)):
        audio = torch.randn(config.batch_size, config.data.window, device=device)
        began = time.perf_counter()
        optimiser.zero_grad()
        with torch.autocast(device, half_precision, enabled=half_precision is not None):
            loss = model(audio)
        loss.backward()
        optimiser.step()
        float(loss.detach())  # waits for the device
        seconds.append(time.perf_counter() - began)
    print(statistics.median(seconds[WARM_UP_STEPS:]))


if __name__ == "__main__":
    main()
