"""The loss and accuracy curves of a training run."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from wamcli.visualization.saving import save_figure


def plot_training_curves(path: Path, history: Sequence[Mapping[str, float | str]]) -> None:
    """Plot the metrics of the log records in `history` against their pair counts. AUC counts as an accuracy."""
    figure = Figure(figsize=(11, 4), layout="constrained")
    metric_names = sorted({name for record in history for name in record})
    for axes, quantity in zip(figure.subplots(1, 2), ("loss", "accuracy"), strict=True):
        for name in (name for name in metric_names if quantity in name.replace("auc", "accuracy")):
            points = [(record["pairs"], record[name]) for record in history if name in record]
            style = ".--" if name.startswith("validation") else ".-"
            axes.plot(*zip(*points, strict=True), style, label=name.removesuffix(quantity).replace("_", " "))
        axes.set(xlabel="pairs seen", ylabel=quantity)
        axes.grid(alpha=0.3)
        axes.legend()
    save_figure(path, figure)
