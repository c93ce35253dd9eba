"""Plots of the context module's anchor assignments and receptive fields."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from wamcli.evaluation.inspection import ContextActivations
from wamcli.network.anchor_attention import QUADRANTS
from wamcli.visualization.saving import save_figure

_MIN_RELATIVE_INFLUENCE = 1e-6  # the lower end of the logarithmic color scale


def _make_panel_grid(
    row_count: int, column_count: int, image_shape: Sequence[int], panel_width_inches: float
) -> tuple[Figure, np.ndarray]:
    panel_height_inches = panel_width_inches * min(max(image_shape[0] / image_shape[1], 0.25), 1.5) + 0.55
    figure_size = panel_width_inches * column_count + 1, panel_height_inches * row_count + 0.6
    figure = Figure(figsize=figure_size, layout="constrained")
    return figure, figure.subplots(row_count, column_count, squeeze=False, subplot_kw={"xticks": [], "yticks": []})


def _draw_image_in_cell_units(axes: Axes, pixels: np.ndarray, grid_shape: Sequence[int]) -> None:
    axes.imshow(pixels, extent=(-0.5, grid_shape[1] - 0.5, grid_shape[0] - 0.5, -0.5))


def draw_assignments(path: Path, pixels: np.ndarray, assignments: np.ndarray, window_stride: int, title: str) -> None:
    """Plot (window offset, anchor, row, column) `assignments`, one row for each offset. `window_stride` is in cells."""
    anchor_count = assignments.shape[1]
    figure, panels = _make_panel_grid(len(QUADRANTS), anchor_count + 2, pixels.shape, 3)
    palette = colormaps["tab10" if anchor_count <= 10 else "turbo"].resampled(max(anchor_count, 10))
    for row, maps, (row_offset, column_offset) in zip(panels, assignments, QUADRANTS, strict=True):
        _draw_image_in_cell_units(row[0], pixels, maps.shape[1:])
        row[0].set_ylabel(
            f"windows offset by\n{column_offset * window_stride} cells right, {row_offset * window_stride} down"
        )
        for anchor_id, (axes, values) in enumerate(zip(row[1:-1], np.ma.masked_invalid(maps), strict=True), 1):
            probability_plot = axes.imshow(values, vmin=0, vmax=1, cmap="viridis")
            mean, variance = (np.ma.filled(value, np.nan) for value in (values.mean(), values.var()))
            axes.set_title(f"anchor {anchor_id}: mean {mean:.2f}, variance {variance:.3f}", size=10)
        argmax = np.ma.masked_where(np.isnan(maps[0]), maps.argmax(0))
        argmax_plot = row[-1].imshow(argmax, cmap=palette, vmin=-0.5, vmax=palette.N - 0.5, interpolation="nearest")
        row[-1].set_title("most probable anchor", size=10)
    figure.colorbar(
        probability_plot, ax=panels[:, :-1], label="probability", location="bottom", shrink=0.3, aspect=40, pad=0.01
    )
    boundaries = np.arange(anchor_count + 1) - 0.5
    colorbar = figure.colorbar(
        argmax_plot, ax=panels[:, -1], label="anchor", location="bottom", boundaries=boundaries, pad=0.01
    )
    colorbar.set_ticks(range(anchor_count), labels=[str(index + 1) for index in range(anchor_count)])
    figure.suptitle(title, parse_math=False)
    save_figure(path, figure)


def draw_receptive_fields(path: Path, activations: Sequence[ContextActivations], image_names: Sequence[str]) -> None:
    """Plot a row for each image, with a panel for each WovenMamba layer."""
    layer_count = len(activations[0].receptive_fields)
    figure, panels = _make_panel_grid(len(activations), layer_count + 1, activations[0].pixels.shape, 4.5)
    for row, record, image_name in zip(panels, activations, image_names, strict=True):
        _draw_image_in_cell_units(row[0], record.pixels, record.receptive_fields[0].shape)
        row[0].set_title(image_name, parse_math=False)
        for stage, (axes, field) in enumerate(zip(row[1:], record.receptive_fields, strict=True), 1):
            influence = (field / (field.max() or 1)).clip(_MIN_RELATIVE_INFLUENCE)
            influence_plot = axes.imshow(influence, norm=LogNorm(_MIN_RELATIVE_INFLUENCE, 1), cmap="magma")
            axes.set_title(f"WovenMamba, stage {stage}")
        for axes in row:
            axes.scatter(*record.query_cell, s=90, facecolors="none", edgecolors="cyan", linewidths=1.5)
    figure.colorbar(influence_plot, ax=panels, label="influence on the circled cell, relative to the maximum")
    figure.suptitle("Effective receptive fields")
    save_figure(path, figure)
