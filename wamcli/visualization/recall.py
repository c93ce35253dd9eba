"""The plot of an evaluation's recall curves."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from wamcli.evaluation.runner import EvaluationResult
from wamcli.visualization.saving import save_figure


def draw_recall(path: Path, results_by_label: Mapping[str, EvaluationResult]) -> None:
    """Plot recall against the error threshold. All results must be of one kind of dataset."""
    protocol = next(iter(results_by_label.values())).protocol
    figure, max_error = Figure(figsize=(8, 5), layout="constrained"), protocol.auc_thresholds[-1]
    axes = figure.subplots()
    for label, result in results_by_label.items():
        errors = np.sort([0, *(row["error"] for row in result.rows), max_error])
        recall = np.arange(len(errors)).clip(max=len(result.rows)) * 100 / len(result.rows)
        aucs = " / ".join(f"{auc:.1f}" for auc in result.summarize()["auc"].values())
        axes.step(errors, recall, where="post", label=f"{label}: AUC {aucs}".replace("$", r"\$"))
    axes.set(xlim=(0, max_error), ylim=(0, 101), title=protocol.name)
    axes.set(xlabel=f"error threshold, {protocol.error_unit}", ylabel="recall, % of pairs")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    save_figure(path, figure)
