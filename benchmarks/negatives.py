"""What sharing negatives within a window costs: held-out loss and ABX error after equal time."""

import argparse
import itertools
import tempfile
from pathlib import Path

import torch

from benchmarks.common import cpc, newest_run, read_json
from cpc_speech.api import Contrastive
from cpc_speech.model.objectives.base import total

# A network so quick that the loss matters. It draws from the batch, as `paper` does.
WORDS = ("streaming", "model.slow_dim=0", "loss.negatives_from=batch", "validation.figures=false")
OBJECTIVES = {"shared": [], "independent": ["objective=benchmarks.negatives:Independent"]}


class Independent(Contrastive):
    """Each prediction draws its own negatives. Validation is unchanged, so that the losses compare."""

    def forward(self, batch):
        if not self.training:
            return super().forward(batch)
        loss, codes = self.losses["main"], self.model.encode(batch.audio)
        targets, steps = loss.project(codes[0]), self.settings.steps
        windows, time, _ = targets.shape
        origins = time - loss.nearest - steps + 1
        predictions = loss.predictor(self.model.summarise(codes)[0][0][:, :origins])
        # One product with the whole batch is faster than gathering each prediction's vectors.
        scores = predictions @ (targets.flatten(0, 1) / self.settings.temperature).T
        valid = (torch.arange(time) < batch.lengths[:, None] // self.model.hop).flatten()
        positives = torch.arange(windows * time).view(windows, time)[:, loss.nearest :].unfold(1, origins, 1)
        pool = valid.nonzero()[:, 0]
        negatives = pool[torch.randint(len(pool), (*positives.shape, self.settings.negatives))]
        chosen = scores.gather(3, torch.cat([positives[..., None], negatives], 3)).float()
        return {
            "loss": total(-(chosen.log_softmax(3)[..., 0] * valid[positives]).sum(), valid[positives].sum())
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="to train on")
    parser.add_argument("unseen", help="a corpus of other speakers")
    parser.add_argument("phones", help="its alignments")
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--negatives", type=int, nargs="+", default=[10, 128])
    options = parser.parse_args()
    for negatives, seed, name in itertools.product(options.negatives, (1, 2), OBJECTIVES):
        with tempfile.TemporaryDirectory() as logs:
            words = [f"loss.negatives={negatives}", f"seed={seed}", f"max_minutes={options.minutes}"]
            cpc("train", *WORDS, *OBJECTIVES[name], *words, f"corpus={options.corpus}", f"log_dir={logs}")
            loss = read_json((run := newest_run(Path(logs))) / "metrics.json")["loss.valid"]
            cpc(
                "abx",
                f"checkpoint={run}",
                f"corpus={options.unseen}",
                f"phones={options.phones}",
                f"log_dir={logs}",
            )
            errors = read_json(newest_run(Path(logs)) / "abx.json")["errors"]["model"]
        scores = (
            f"loss {loss['values'][-1]:.3f}, ABX {100 * errors['within']:.1f} / {100 * errors['across']:.1f}"
        )
        print(f"{negatives} {name}, seed {seed}: {loss['steps'][-1]} steps, {scores}", flush=True)


if __name__ == "__main__":
    main()
