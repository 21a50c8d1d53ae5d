"""One metric of several runs against their steps. A group of seeds gives its mean and deviation."""

import io
from collections import Counter
from pathlib import Path

import numpy as np

from cpc_speech.configs.keys import nearest
from cpc_speech.configs.usage import TRAINING_COMMANDS
from cpc_speech.data.system.files import write_atomically
from cpc_speech.model.errors import InputError
from cpc_speech.tracking.comparison.columns import Row, is_rate
from cpc_speech.tracking.records import EXPERIMENT, RunRecord

FORMATS = ("png", "pdf", "svg")

Curve = tuple[np.ndarray, np.ndarray]  # steps and values


def plot_runs(rows: list[Row], log_dir: str | Path, metric: str, out: str | Path) -> None:
    """`rows` are from `compare_runs`."""
    from matplotlib.figure import Figure
    from matplotlib.text import Text

    path = Path(out)
    kind = path.suffix.lower().removeprefix(".")
    if kind not in FORMATS:
        raise InputError(f"out={out} must be a file whose name ends in .png, .pdf or .svg")
    figure = Figure((6, 4), layout="constrained")
    axes = figure.subplots()
    scale = 100 if is_rate(metric) else 1
    curves = read_curves(rows, Path(log_dir), metric)
    lines = []
    for seeds in curves.values():
        steps, values = on_common_steps(seeds)
        mean = scale * values.mean(0)
        lines += axes.plot(steps, mean, marker="o" if len(steps) < 30 else "", markersize=3)
        if len(seeds) > 1:
            deviation = scale * values.std(0, ddof=1)
            axes.fill_between(
                steps, mean - deviation, mean + deviation, color=lines[-1].get_color(), alpha=0.2
            )
    axes.set(xlabel="step", ylabel=f"{metric} (%)" if scale > 1 else metric)
    axes.legend(lines, list(curves))
    for text in figure.findobj(Text):
        text.set_parse_math(False)  # a `$` in a run's name is a `$`
    image = io.BytesIO()
    figure.savefig(image, format=kind, dpi=150)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, image.getvalue())


def read_curves(rows: list[Row], log_dir: Path, metric: str) -> dict[str, list[Curve]]:
    """For each row of training runs that logged the metric, by its label: the curve of each run."""
    trained = [row for row in rows if row["command"] in TRAINING_COMMANDS]
    namesakes = Counter(row["name"] for row in trained)
    curves: dict[str, list[Curve]] = {}
    known: set[str] = set()
    for row in trained:
        ids = row["id"] if isinstance(row["id"], list) else [row["id"]]
        label = row["name"]
        if label == EXPERIMENT or namesakes[label] > 1:
            label = f"{'run' if label == EXPERIMENT else label} {','.join(map(str, ids))}"
        for number in ids:
            metrics = RunRecord(log_dir / str(number)).read("metrics")
            known |= metrics.keys()
            if series := metrics.get(metric):
                curves.setdefault(label, []).append((np.array(series["steps"]), np.array(series["values"])))
    if not curves:
        hint = f" Did you mean {nearest(metric, sorted(known))}?" if known else ""
        if metric.startswith(("abx.", "phone.")):
            hint = " Training logs it when phones= is set."
        raise InputError(f"runs.plot: no training run has logged {metric}.{hint}")
    return curves


def on_common_steps(curves: list[Curve]) -> Curve:
    """The steps that all curves span, and each curve at those: `[curves, steps]`."""
    steps = np.unique(np.concatenate([own for own, _ in curves]))
    steps = steps[(steps >= max(own[0] for own, _ in curves)) & (steps <= min(own[-1] for own, _ in curves))]
    return steps, np.stack([np.interp(steps, *curve) for curve in curves])
