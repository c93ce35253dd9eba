"""The plot of a pair's matches after each stage of the pipeline."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from wamcli.evaluation.inspection import StageMatches
from wamcli.matching.image_pyramid import ImagePair
from wamcli.matching.stages import StageName
from wamcli.visualization.saving import save_figure

_STAGE_TITLES: dict[StageName, str] = {
    "coarse": "coarse matching",
    "consistency": "local affine filtering",
    "alignment": "Lucas-Kanade alignment",
    "fine": "fine stage",
    "search": "view search",
    "surfaces": "match propagation",
    "verification": "RANSAC inliers of all passes so far",
}
_STAGES_OUTSIDE_PASSES = ("search", "surfaces")
_PANEL_HEIGHT, _IMAGE_GAP = 400, 8  # axis units


def _split_into_columns(stages: Sequence[StageMatches]) -> list[list[StageMatches]]:
    columns: list[list[StageMatches]] = []
    for stage, matches in stages:
        if not columns or stage in ("coarse", *_STAGES_OUTSIDE_PASSES):
            columns.append([])
        columns[-1].append((stage, matches))
    return columns


def draw_stages(path: Path, images: ImagePair, stages: Sequence[StageMatches], title: str) -> None:
    """Plot a column for each pass, view search and match propagation. A match has one color in both images."""
    columns = _split_into_columns(stages)
    widths = [min(_PANEL_HEIGHT * image.size[0] / image.size[1], 3 * _PANEL_HEIGHT) for image in images]
    scales = [width / image.size[0] for width, image in zip(widths, images, strict=True)]
    lefts = 0, widths[0] + _IMAGE_GAP
    row_count, panel_width = max(map(len, columns)), lefts[1] + widths[1]
    row_height_inches = min(7 * _PANEL_HEIGHT / panel_width, 4) + 0.4
    figure = Figure(figsize=(7 * len(columns), row_count * row_height_inches + 0.6), layout="constrained")
    panels, pass_count = figure.subplots(row_count, len(columns), squeeze=False).T, 0
    for axes in panels.flat:
        axes.set_axis_off()
    for column_panels, column in zip(panels, columns, strict=True):
        is_pass = column[0][0] not in _STAGES_OUTSIDE_PASSES
        pass_count += is_pass
        for axes, (stage, matches) in zip(column_panels, column, strict=False):
            colors = colormaps["hsv"](0.85 * matches.points0 @ [0.7, 0.3] / np.dot(images[0].size, [0.7, 0.3]))
            for image, points, scale, left in zip(
                images, (matches.points0, matches.points1), scales, lefts, strict=True
            ):
                gray = image.gray.get_level_at(max(1, 1 / scale))
                extent = left, left + scale * image.size[0], scale * image.size[1], 0
                axes.imshow(gray, cmap="gray", extent=extent, vmax=1.4 * gray.max())
                axes.scatter(*((points + 0.5) * scale + [left, 0]).T, s=6, c=colors, linewidths=0)
            axes.set(xlim=(0, panel_width), ylim=(_PANEL_HEIGHT, 0))
            label = f"Pass {pass_count}, {_STAGE_TITLES[stage]}" if is_pass else _STAGE_TITLES[stage]
            axes.set_title(f"{label[0].upper()}{label[1:]}: {len(matches):,} matches")
    figure.suptitle(title, size=14, wrap=True)
    save_figure(path, figure)
