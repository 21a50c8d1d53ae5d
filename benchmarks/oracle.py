"""Compare the product's loss and gradients with the plain model's, on the same weights and negatives."""

from collections.abc import Callable
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from benchmarks.plain import PlainCPC
from cpc_speech.configs.schema import Config
from cpc_speech.model.layers.predictors import LinearPredictor
from cpc_speech.model.networks.cpc import CPC
from cpc_speech.model.objectives import infonce
from cpc_speech.model.objectives.base import Inputs, mean
from cpc_speech.model.objectives.infonce import Contrastive
from cpc_speech.training.process.hardware import Hardware


def _as_plain(objective: Contrastive, read: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
    """`read` of each of the product's weights, in the plain model's names and layouts."""
    plain = {}
    for branch, loss in objective.losses.items():
        own, encoder = {}, objective.model.encoders[branch]
        for index, conv in enumerate(encoder.layers):
            weight = read(conv.weight)
            own[f"convs.{index}.weight"] = weight.mT if weight.ndim == 3 else weight[..., None]
            own[f"convs.{index}.bias"] = read(conv.bias)
        for prefix, module in [
            ("norms", encoder.norms),
            ("project", loss.project),
            ("", objective.model.contexts[branch]),
        ]:
            own |= {name: read(weight) for name, weight in module.named_parameters(prefix)}
        if isinstance(loss.predictor, LinearPredictor):
            maps = read(loss.predictor.maps.weight).chunk(loss.settings.steps)
            own |= {f"heads.{step}.weight": weight for step, weight in enumerate(maps)}
        else:
            for name, stacked in loss.predictor.layers.named_parameters():
                for step, weight in enumerate(read(stacked)):
                    laid_out = weight.T if name.endswith("weight") else weight.squeeze(0)
                    own[f"heads.{step}.{name.replace('gain', 'weight')}"] = laid_out
        plain |= {f"branches.{branch}.{name}": value.cpu().double() for name, value in own.items()}
    return plain


def _negatives(candidates: Tensor, time: int, nearest: int) -> Tensor:
    """From `[batch, steps, count]`: each prediction's, without its positive or else without the last."""
    batch, steps, count = candidates.shape
    chosen = torch.zeros(steps, batch, time - nearest - steps + 1, count - 1, dtype=torch.long)
    for step, row, origin in np.ndindex(chosen.shape[:3]):
        drawn = candidates[row, step]
        chosen[step, row, origin] = drawn[drawn != row * time + origin + nearest + step][: count - 1]
    return chosen


def errors(config: Config, hardware: Hardware, batch: int) -> tuple[float, float, float]:
    """Relative errors against float64: of the loss, of the gradient, and of its part along the true one.

    Rounding flips some ReLUs, which adds much noise across the gradient. A fault shows along it.
    """
    settings = config.loss.model_copy(update={"dropout": 0.0})
    model = config.model.model_copy(update={"dropout": 0.0})
    hardware.seed(0)
    objective = Contrastive(CPC(model), settings).to(hardware.device)
    # Bursts of noise, so that frames differ as they do in speech.
    audio = torch.randn(batch, config.data.window) * torch.rand(
        batch, config.data.window // 160
    ).repeat_interleave(160, 1)
    lengths, speakers = torch.full((batch,), config.data.window), torch.zeros(batch, dtype=torch.long)

    draws, draw = [], infonce.draw_candidates

    def recorded(*arguments):
        draws.append(draw(*arguments))
        return draws[-1]

    with mock.patch.object(infonce, "draw_candidates", recorded), hardware.autocast():
        totals = objective(Inputs(*(x.to(hardware.device) for x in (audio, lengths, speakers))))
    loss, scale = mean(totals["loss"]), 1024 if hardware.precision == "fp16" else 1
    (scale * loss).backward()

    time, chosen = config.data.window // config.model.hop, {}
    for name, branch in settings.branches(config.model).items():
        if branch.negatives_from == "window" and branch.negatives + 1 >= time:
            candidates = torch.arange(batch * time).view(batch, 1, time)
        else:
            candidates = draws.pop(0)[0].cpu().view(batch, -1, min(branch.negatives + 1, batch * time))
        chosen[name] = _negatives(candidates.expand(-1, branch.steps, -1), time, branch.offset + 1)
    plain = PlainCPC(model, settings).double()
    plain.load_state_dict(dict(plain.named_buffers()) | _as_plain(objective, Tensor.detach))
    expected = plain(audio.double(), chosen)
    expected.backward()

    ours = _as_plain(objective, lambda weight: weight.grad / scale)
    wanted, got = (
        torch.cat(x)
        for x in zip(
            *((w.grad.flatten(), ours[n].flatten()) for n, w in plain.named_parameters()), strict=True
        )
    )
    along = (got @ wanted / (wanted @ wanted)).item()
    return (
        abs(loss.item() / expected.item() - 1),
        ((got - wanted).norm() / wanted.norm()).item(),
        abs(along - 1),
    )
