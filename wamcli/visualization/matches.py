"""The plot of two images side by side, with their matches."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke

from wamcli.io.images import read_image
from wamcli.matching.correspondences import select_one_per_cell
from wamcli.matching.matcher import Matches
from wamcli.visualization.saving import save_figure

_FIGURE_WIDTH, _MAX_IMAGE_HEIGHT, _IMAGE_GAP, _CAPTION_HEIGHT = 1600, 1000, 12, 72  # px
_DPI = 100
_FONT_SIZE = 14  # points
_LINES_PER_SIDE = 5  # of the grid over the inliers, in each cell of which one match gets a line
_BACKGROUND_COLOR = "#14161a"
# Blue and orange stay distinct with a red-green color deficiency, and the marker shapes differ too.
_INLIER_COLORMAP = LinearSegmentedColormap.from_list("inliers", ["#2f7bff", "#2fc4ff", "#b0f2ff"])
_OUTLIER_COLOR = "#ff9d00"


def _draw_inliers(axes: Axes, points0: np.ndarray, points1: np.ndarray) -> None:
    """A match has the same shade in both images, which follows its position in image 0."""
    if not len(points0):
        return
    positions = points0 @ [1, 0.4]
    colors = _INLIER_COLORMAP((positions - positions.min()) / (np.ptp(positions) + 1e-6))
    for points in (points0, points1):
        axes.scatter(points[:, 0], points[:, 1], s=11, c=colors, edgecolors=_BACKGROUND_COLOR, linewidths=0.3)
    # The matches are in raster order, so without a shuffle every line would start at the top of its cell.
    order = np.random.default_rng(0).permutation(len(points0))
    indices = order[select_one_per_cell(points0[order], np.ptp(points0, axis=0).max() / _LINES_PER_SIDE + 1)]
    segments = list(np.stack([points0[indices], points1[indices]], 1))
    axes.add_collection(LineCollection(segments, colors=colors[indices], linewidths=0.9))


def _draw_outliers(axes: Axes, points: np.ndarray) -> None:
    outline = withStroke(linewidth=2.2, foreground=_BACKGROUND_COLOR)
    axes.scatter(
        points[:, 0], points[:, 1], s=18, c=_OUTLIER_COLOR, marker="x", linewidths=1.1, path_effects=[outline], zorder=3
    )


def _draw_caption(axes: Axes, image_paths: tuple[Path, Path], matches: Matches, top: float) -> None:
    """Below `top`, draw a line with the file names, and one with the legend and the geometry or rejection reason."""
    names = f"{image_paths[0].name}  |  {image_paths[1].name}"
    axes.text(
        _FIGURE_WIDTH / 2, top + 19, names, color="white", size=_FONT_SIZE, ha="center", va="center", parse_math=False
    )
    inlier_count = int(matches.inliers.sum())
    geometry = matches.geometry
    status = f"verified geometry: {geometry.kind}" if geometry else f"not verified: {matches.rejection}"
    handles = [
        Line2D([], [], ls="", marker="o", color=_INLIER_COLORMAP(0.5), label=f"inliers: {inlier_count:,}"),
        Line2D(
            [], [], ls="", marker="x", mew=2, color=_OUTLIER_COLOR, label=f"outliers: {len(matches) - inlier_count:,}"
        ),
        Line2D([], [], ls="", label=status),
    ]
    axes.legend(
        handles=handles,
        loc="lower center",
        ncols=len(handles),
        fontsize=_FONT_SIZE,
        labelcolor="white",
        frameon=False,
        markerscale=1.5,
        handlelength=1,
        handletextpad=0.4,
        borderaxespad=0.1,
    )


def draw_matches(path: Path, image_paths: tuple[Path, Path], matches: Matches) -> None:
    """Plot inliers as blue dots, a sample of them joined by lines, and outliers as orange crosses."""
    aspect_ratios = [width / height for width, height in (matches.size0, matches.size1)]
    height = min(_MAX_IMAGE_HEIGHT, (_FIGURE_WIDTH - _IMAGE_GAP) / sum(aspect_ratios))
    widths, figure_height = [aspect_ratio * height for aspect_ratio in aspect_ratios], height + _CAPTION_HEIGHT
    figure = Figure(figsize=(_FIGURE_WIDTH / _DPI, figure_height / _DPI), dpi=_DPI, facecolor=_BACKGROUND_COLOR)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, _FIGURE_WIDTH), ylim=(figure_height, 0))
    axes.set_axis_off()

    left, figure_points = (_FIGURE_WIDTH - _IMAGE_GAP - sum(widths)) / 2, []
    for image_path, width, points in zip(image_paths, widths, (matches.keypoints0, matches.keypoints1), strict=True):
        decoded = read_image(image_path, _FIGURE_WIDTH)
        axes.imshow(decoded.pixels, extent=(left, left + width, height, 0), aspect="auto", alpha=0.7)
        figure_points.append((points + 0.5) * width / decoded.size[0] + [left, 0])
        left += width + _IMAGE_GAP

    _draw_inliers(axes, figure_points[0][matches.inliers], figure_points[1][matches.inliers])
    _draw_outliers(axes, np.concatenate([points[~matches.inliers] for points in figure_points]))
    _draw_caption(axes, image_paths, matches, height)
    save_figure(path, figure)
