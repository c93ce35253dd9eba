"""Plots of a scene: its view graph, and the top view of a sparse model."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from wamcli.colmap.model import SparseModel, compute_camera_centers
from wamcli.visualization.saving import save_figure

_TARGET_POINT_COUNT, _MAX_LABEL_COUNT = 40_000, 60
_IMAGE_COLOR, _HIGHLIGHT_COLOR = "#1f6fd0", "#e0302a"


def _estimate_ground_axes(model: SparseModel) -> np.ndarray:
    """Return a (2, 3) basis of the ground plane.

    Most cameras have no roll, so their x axes span that plane. Aerial cameras look down at it.
    """
    x_axes, down = model.cam_from_world[:, 0, :3], model.cam_from_world[:, 1, :3].mean(0)
    eigenvalues, eigenvectors = np.linalg.eigh(x_axes.T @ x_axes / len(x_axes))
    if eigenvalues[1] > 0.05 and (eigenvalues[0] < 0.1 * eigenvalues[1] or np.linalg.norm(down) < 0.3):
        normal = eigenvectors[:, 0]
        down = normal * np.sign(normal @ (down + 0.1 * model.cam_from_world[:, 2, :3].mean(0)) or 1)
    forward = np.cross(eigenvectors[:, 2], down)
    forward /= np.linalg.norm(forward) + 1e-12
    return np.array([np.cross(down / (np.linalg.norm(down) + 1e-12), forward), forward])


def _draw_cameras(axes: Axes, ground_axes: np.ndarray, poses: np.ndarray, color: str, label: str) -> None:
    centers, directions = compute_camera_centers(poses) @ ground_axes.T, poses[:, 2, :3] @ ground_axes.T
    axes.quiver(*centers.T, *directions.T, color=color, angles="xy", scale=30, width=0.003, zorder=3)
    axes.scatter(centers[:, 0], centers[:, 1], s=16, c=color, label=label, zorder=3)


def _draw_top_view(axes: Axes, model: SparseModel, query_poses: np.ndarray | None = None) -> None:
    ground_axes = _estimate_ground_axes(model)
    points = model.points[:: max(1, len(model.points) // _TARGET_POINT_COUNT)] @ ground_axes.T
    if len(points):  # Distant outliers would otherwise set the axis limits.
        low, high = np.quantile(points, [0.02, 0.98], axis=0)
        points = points[((points > low - 0.2 * (high - low)) & (points < high + 0.2 * (high - low))).all(1)]
    axes.scatter(points[:, 0], points[:, 1], s=1, c="0.45", linewidths=0, label=f"{len(model.points):,} points")
    _draw_cameras(axes, ground_axes, model.cam_from_world, _IMAGE_COLOR, f"{len(model.names):,} cameras")
    if query_poses is not None and len(query_poses):
        _draw_cameras(axes, ground_axes, query_poses, _HIGHLIGHT_COLOR, f"{len(query_poses):,} localized queries")
    axes.set_aspect("equal", "datalim")
    axes.set(title="Top view of the model", xlabel="model units")
    axes.legend(loc="upper right")


def _draw_view_graph(
    axes: Axes, names: Sequence[str], match_counts: Mapping[tuple[int, int], int], flagged_names: set[str]
) -> LineCollection:
    """Draw the images on a circle, and return the edges, for a color bar."""
    angles = 2 * np.pi * np.arange(len(names)) / len(names)
    positions = np.c_[np.sin(angles), np.cos(angles)]
    pairs = sorted((pair for pair in match_counts if match_counts[pair]), key=match_counts.__getitem__)
    edges = LineCollection([positions[list(pair)] for pair in pairs], cmap="viridis_r", norm=LogNorm(30, 3000), lw=1)
    edges.set_array([match_counts[pair] for pair in pairs])
    axes.add_collection(edges)
    colors = [_HIGHLIGHT_COLOR if name in flagged_names else _IMAGE_COLOR for name in names]
    axes.scatter(positions[:, 0], positions[:, 1], s=22, c=colors, zorder=3)
    label_stride = math.ceil(len(names) / _MAX_LABEL_COUNT)
    for index, (name, angle) in enumerate(zip(names, np.degrees(angles), strict=True)):
        if index % label_stride == 0:
            is_right = angle <= 180
            style = {
                "ha": "left" if is_right else "right",
                "rotation": (90 if is_right else 270) - angle,
                "va": "center",
            }
            label = name if len(name) < 18 else "\N{HORIZONTAL ELLIPSIS}" + name[-16:]
            x, y = 1.04 * positions[index]
            axes.text(x, y, label, size=7, color=colors[index], rotation_mode="anchor", parse_math=False, **style)
    axes.set(xlim=(-1.5, 1.5), ylim=(-1.5, 1.5), aspect="equal")
    axes.set_title("View graph; poorly connected or unregistered images in red")
    axes.set_axis_off()
    return edges


def draw_scene(
    path: Path,
    names: Sequence[str],
    match_counts: Mapping[tuple[int, int], int],
    flagged_names: set[str],
    model: SparseModel | None,
) -> None:
    """Plot the view graph, and the top view of `model`. The keys of `match_counts` are indices into `names`."""
    figure = Figure(figsize=(16 if model else 8.5, 7.5), dpi=100, layout="constrained")
    panels = figure.subplots(1, 2 if model else 1, squeeze=False)[0]
    edges = _draw_view_graph(panels[0], names, match_counts, flagged_names)
    figure.colorbar(edges, ax=panels[0], label="matches", shrink=0.5)
    if model:
        _draw_top_view(panels[1], model)
    save_figure(path, figure)


def draw_map(path: Path, model: SparseModel, query_poses: np.ndarray) -> None:
    """Plot the top view of `model` with the localized queries, whose poses are (n, 3, 4) `cam_from_world`."""
    figure = Figure(figsize=(11, 9), dpi=100, layout="constrained")
    _draw_top_view(figure.subplots(), model, query_poses)
    save_figure(path, figure)
