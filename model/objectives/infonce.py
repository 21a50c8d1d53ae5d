"""The InfoNCE loss as batched matrix products."""

import torch
from torch import Tensor, nn

from cpc_speech.model.layers.predictors import PREDICTORS
from cpc_speech.model.layers.products import Linear
from cpc_speech.model.networks.cpc import CPC
from cpc_speech.model.objectives.base import Inputs, Objective, ParameterGroup, Totals, mean, total
from cpc_speech.model.objectives.settings import LossSettings

# The rows of the sums that the loss returns. Each has one column per predicted step.
COUNT, LOSS, CORRECT, CHANCE_LOSS, CHANCE_CORRECT = range(5)
FEW = 32  # so few candidates are cheap to draw for each step, and one set alone would be noisy
TIE = 1e-5  # scores this close differ by rounding error alone


def draw_candidates(valid: Tensor, pools: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Draw `count` distinct positions for each window, uniformly from the valid positions of its pool.

    `valid` is `[batch, time]`; windows with equal `pools` share one. Returns indices into the
    flattened batch, `[batch, count]`, and each pool's size. Draws beyond that size are repeats.
    """
    pools = (pools[:, None] > pools).sum(1)  # renumbered from 0
    keys = (pools[:, None] << 31) + torch.randint(1 << 31, valid.shape, device=valid.device)
    shuffled = keys.masked_fill(~valid, 1 << 62).flatten().argsort()
    counts = valid.sum(1)
    first = ((pools[:, None] > pools) * counts).sum(1, keepdim=True)
    size = ((pools[:, None] == pools) * counts).sum(1, keepdim=True)
    start = torch.randint(1 << 31, first.shape, device=valid.device)
    picks = first + (start + torch.arange(count, device=valid.device)) % size.clamp(min=1)
    return shuffled[picks.clamp(max=len(shuffled) - 1)], size[:, 0]


class InfoNCE(nn.Module):
    """Scores each prediction's positive against negatives that its window's predictions share.

    A window draws sets of `negatives + 1` distinct candidates. Each prediction puts its positive in
    place of one of them: the positive's own copy if it was drawn, else the last. What remains
    is a uniform sample of the other positions.
    """

    def __init__(self, context_dim: int, width: int, settings: LossSettings) -> None:
        super().__init__()
        assert isinstance(settings.offset, int), "resolved by LossSettings.branches"
        self.settings = settings
        self.nearest = settings.offset + 1  # positions from a context to its first target
        self.project = Linear(width, settings.target_dim) if settings.target_dim else nn.Identity()
        self.predictor = PREDICTORS[settings.predictor](context_dim, settings.target_dim or width, settings)

    def score(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """`[batch, steps, time, candidates]` from `[batch, 1 or steps, candidates, dim]`."""
        rows = predictions.reshape(*targets.shape[:2], -1, predictions.shape[3])
        return (rows @ (targets / self.settings.temperature).mT).view(*predictions.shape[:3], -1)

    def _draw(self, targets: Tensor, valid: Tensor, speakers: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The candidates, each pool's size, and the slot that each position takes as a positive."""
        batch, time = valid.shape
        steps = self.settings.steps
        rows = torch.arange(batch, device=valid.device)
        pools = {"window": rows, "speaker": speakers, "batch": torch.zeros_like(rows)}
        count = min(self.settings.negatives + 1, batch * time)
        sets = steps if count <= FEW else 1
        drawn, size = draw_candidates(valid, pools[self.settings.negatives_from], sets * count)
        candidates = targets.flatten(0, 1).index_select(0, drawn.flatten()).view(batch, sets, count, -1)
        own = torch.arange(batch * time, device=valid.device).view(batch, 1, time, 1)
        copies = drawn.view(batch, sets, 1, count) == own
        copies[..., -1].fill_(True)
        first_match = copies.byte().argmax(3, keepdim=True)
        return candidates, size, first_match.expand(-1, steps, -1, -1)

    def forward(self, z: Tensor, context: Tensor, lengths: Tensor, speakers: Tensor) -> Tensor:
        """Return the sums. `lengths` counts each window's positions that are not padding."""
        batch, time, _ = z.shape
        origins = time - self.nearest - self.settings.steps + 1
        times = torch.arange(time, device=z.device)
        ahead = times[self.nearest :].unfold(0, origins, 1)  # [steps, origins]: each target's time
        valid = times < lengths[:, None]
        targets = self.project(z)
        predictions = self.predictor(context[:, :origins]).contiguous()
        own = self.score(predictions, targets[:, None])  # against every position of the same window
        positions = ahead.expand(batch, -1, -1)[..., None]

        if self.settings.negatives_from == "window" and self.settings.negatives + 1 >= time:
            # The whole window competes.
            scores = own.float()
            size = lengths
            slot = positions
        else:
            candidates, size, slots = self._draw(targets, valid, speakers)
            slot = slots.gather(2, positions)
            scores = self.score(predictions, candidates).scatter(3, slot, own.gather(3, positions)).float()

        count = scores.shape[3]
        size = size.clamp(1, count)[:, None, None]
        scores = scores + torch.where(torch.arange(count, device=z.device) < size, 0.0, -1e30)[:, None]
        losses = -scores.log_softmax(3).gather(3, slot)[..., 0]
        with torch.no_grad():
            # Half-precision scores often tie. Those that lead share the point.
            best = scores.amax(3, keepdim=True)
            leading = (scores - (best - TIE * (1 + best.abs()))).sign_().relu_()
            correct = leading.gather(3, slot)[..., 0] / leading.sum(3)
        terms = torch.broadcast_tensors(torch.ones_like(losses), losses, correct, size.log(), 1 / size)
        return torch.where(valid[:, ahead], torch.stack(terms), 0).sum((1, 3))


def name_sums(branches: dict[str, Tensor]) -> Totals:
    """Each branch counts equally. Accuracies per predicted step are the main branch's."""
    main = branches["main"]
    summed = {name: sums.sum(1) for name, sums in branches.items()}
    count = summed["main"][COUNT].detach()
    shares = [mean(total(sums, sums[COUNT].expand_as(sums))) for sums in summed.values()]
    pooled = torch.stack(shares).mean(0) * count
    rows = {"loss": LOSS, "loss.chance": CHANCE_LOSS, "accuracy": CORRECT, "accuracy.chance": CHANCE_CORRECT}
    totals = {name: total(pooled[row], count) for name, row in rows.items()}
    if len(branches) > 1:
        totals |= {f"loss.{name}": total(sums[LOSS], sums[COUNT]) for name, sums in summed.items()}
    totals["prediction.step"] = total(main[CORRECT], main[COUNT])
    return totals | {"prediction.chance": total(summed["main"][CHANCE_CORRECT], count)}


class Contrastive(Objective):
    """InfoNCE on each branch: contexts, from the augmented audio if there is any, predict the codes."""

    model: CPC
    settings: LossSettings

    def __init__(self, model: CPC, settings: LossSettings) -> None:
        super().__init__(model, settings)
        self.losses = nn.ModuleDict()
        for name, loss in settings.branches(model.settings).items():
            branch = model.settings.branches[name]
            self.losses[name] = InfoNCE(branch.context_dim, branch.width, loss)

    def parameter_groups(self) -> list[ParameterGroup]:
        return [
            ParameterGroup("encoder", [self.model.encoders]),
            ParameterGroup("context", [self.model.contexts]),
            *super().parameter_groups(),
        ]

    def forward(self, batch: Inputs) -> Totals:
        codes = self.model.encode(batch.audio)
        heard_codes = codes if batch.augmented is None else self.model.encode(batch.augmented)
        contexts, _ = self.model.summarise(heard_codes)
        lengths = batch.lengths // self.model.hop
        sums = {}
        for (name, loss), z, context in zip(self.losses.items(), codes, contexts, strict=True):
            sums[name] = loss(z, context, lengths, batch.speakers)
        return name_sums(sums)

    def prediction_scores(self, audio: Tensor) -> Tensor | None:
        """`[steps ahead, positions]`: how well each position is told from the clip's others."""
        loss = self.losses["main"]
        assert isinstance(loss, InfoNCE)
        codes = self.model.encode(audio[None])
        contexts, _ = self.model.summarise(codes)
        targets = loss.project(codes[0])[:, None]
        probabilities = loss.score(loss.predictor(contexts[0]), targets)[0].softmax(2)
        scores = torch.full_like(probabilities[..., 0], torch.nan)
        for step, table in enumerate(probabilities):
            scores[step, loss.nearest + step :] = table.diagonal(loss.nearest + step)
        return scores
