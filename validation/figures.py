"""Figures, as RGB images. The slow imports happen only when one is drawn."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from cpc_speech.model.settings import SAMPLE_RATE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_LABELS = 60
COLOURS = 10  # in Matplotlib's cycle
MARKERS = "os^Dv*"


@dataclass(frozen=True)
class Clip:
    audio: np.ndarray
    log_mel: np.ndarray  # [frames, mels]
    features: np.ndarray  # [steps, dim]
    scores: np.ndarray  # [steps ahead, steps]: the probability given to the true target


def _figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure

    return Figure((width, height), dpi=100)


def _render(figure: "Figure") -> np.ndarray:
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.text import Text

    for text in figure.findobj(Text):
        text.set_parse_math(False)  # a `$` in a speaker's name is a `$`
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]


def tsne_figure(embeddings: np.ndarray, speakers: np.ndarray, title: str) -> np.ndarray:
    from sklearn.manifold import TSNE

    points = np.zeros((len(embeddings), 2))
    if len(embeddings) > 3 and embeddings.shape[1] > 1 and np.ptp(embeddings, axis=0).any():
        standard = (embeddings - embeddings.mean(0)) / (embeddings.std(0) + 1e-6)
        perplexity = min(10, (len(embeddings) - 1) / 3)
        points = TSNE(perplexity=perplexity, max_iter=500, random_state=0).fit_transform(standard)
    figure = _figure(7, 6.5)
    axes = figure.add_axes((0.02, 0.02, 0.96, 0.92), xticks=[], yticks=[], title=f"t-SNE by speaker, {title}")
    names = np.unique(speakers)
    for number, name in enumerate(names):
        own = points[speakers == name]
        colour = f"C{number % COLOURS}"
        marker = MARKERS[number // COLOURS % len(MARKERS)]
        axes.plot(*own.T, marker, color=colour, alpha=0.8)
        if len(names) <= MAX_LABELS:
            from_median = np.abs(own - np.median(own, axis=0)).sum(1)
            centre = own[from_median.argmin()]
            axes.annotate(name[:10], centre, (4, 4), textcoords="offset points", fontsize=7, color=colour)
    return _render(figure)


def panels_figure(panels: dict[str, np.ndarray], seconds: float) -> np.ndarray:
    """Images of `[rows, time]`, one above the other on one time axis."""
    figure = _figure(8, 1.9 * len(panels) + 0.4)
    margins = {"left": 0.07, "right": 0.98, "top": 0.94, "bottom": 0.1, "hspace": 0.28}
    rows = figure.subplots(len(panels), sharex=True, gridspec_kw=margins)
    for axes, (title, image) in zip(rows, panels.items(), strict=True):
        extent = (0, seconds, 0.5, len(image) + 0.5)
        axes.imshow(image, origin="lower", aspect="auto", interpolation="nearest", extent=extent)
        axes.set_title(title, fontsize=9)
    rows[-1].set_xlabel("seconds")
    return _render(figure)


def clip_figure(clip: Clip) -> np.ndarray:
    features = (clip.features - clip.features.mean(0)) / (clip.features.std(0) + 1e-6)
    panels = {
        "log-mel spectrogram": clip.log_mel.T,
        "features, each standardised": features.T.clip(-3, 3),
        f"probability of the true frame by steps ahead (brightest {np.nanmax(clip.scores):.2f})": clip.scores,
    }
    return panels_figure(panels, len(clip.audio) / SAMPLE_RATE)


def confusion_figure(truth: np.ndarray, predictions: np.ndarray, names: list[str], title: str) -> np.ndarray:
    """Labels index `names`. Only the most frequent are drawn."""
    present, counts = np.unique(truth, return_counts=True)
    most_frequent = present[np.argsort(-counts)[:MAX_LABELS]]
    shown = sorted(most_frequent, key=lambda label: names[label])
    confusions = [np.bincount(predictions[truth == label], minlength=len(names)) for label in shown]
    shares = [row[shown] / row.sum() for row in confusions]
    figure = _figure(8.5, 7.5)
    axes = figure.add_axes((0.12, 0.12, 0.86, 0.82), title=title, xlabel="predicted", ylabel="true")
    figure.colorbar(axes.imshow(shares, vmin=0, vmax=1, cmap="Blues"))
    labels = [names[label][:10] for label in shown]
    axes.set_xticks(range(len(shown)), labels, rotation=90, fontsize=7)
    axes.set_yticks(range(len(shown)), labels, fontsize=7)
    return _render(figure)


def comparison_figure(scores: dict[str, dict[str, float]]) -> np.ndarray:
    """A panel of bars for each measure, from `scores[measure][source]`."""
    sources = list(next(iter(scores.values())))
    figure = _figure(2.4 + 1.9 * len(scores), 1.2 + 0.32 * len(sources))
    margins = {"left": 2.3 / figure.get_figwidth(), "right": 0.99, "top": 1 - 0.5 / figure.get_figheight()}
    panels = figure.subplots(1, len(scores), sharey=True, squeeze=False, gridspec_kw=margins)[0]
    for axes, (measure, row) in zip(panels, scores.items(), strict=True):
        bars = axes.barh(range(len(row)), [100 * row[source] for source in sources])
        axes.bar_label(bars, fmt="%.1f", fontsize=7)
        axes.set_title(f"{measure} (%)", fontsize=8)
        axes.set(xticks=[], xmargin=0.25)
    panels[0].set_yticks(range(len(sources)), [source[-36:] for source in sources], fontsize=8)
    panels[0].invert_yaxis()
    return _render(figure)


def depth_figure(scores: dict[str, dict[str, float]], layers: dict[str, dict[str, str]]) -> np.ndarray:
    """A row of panels for each model, from `scores[measure][source]` and `layers[model][layer] = source`.

    Sources that are no layer of a model, such as baselines, are drawn as levels.
    """
    figure = _figure(0.6 + 3.4 * len(scores), 3.4 * len(layers))
    figure.set_layout_engine("constrained")
    rows = figure.subplots(len(layers), len(scores), sharey="col", squeeze=False)
    of_models = {source for sources in layers.values() for source in sources.values()}
    for panels, (model, sources) in zip(rows, layers.items(), strict=True):
        for axes, (measure, row) in zip(panels, scores.items(), strict=True):
            axes.plot([100 * row[source] for source in sources.values()], "o-")
            for number, other in enumerate(source for source in row if source not in of_models):
                axes.axhline(100 * row[other], color=f"C{1 + number}", linestyle=":", label=other[-36:])
            axes.set_xticks(range(len(sources)), list(sources), rotation=90, fontsize=7)
            axes.set_title(f"{model[-36:]}\n{measure} (%)", fontsize=8)
            axes.set_xlabel("layer", fontsize=8)
        if panels[0].get_legend_handles_labels()[0]:
            panels[0].legend(fontsize=7)
    return _render(figure)
