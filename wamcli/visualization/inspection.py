"""The directory of figures that `wam inspect` writes."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from wamcli.evaluation.inspection import Inspection

_STAGES_NAME, _RECEPTIVE_FIELDS_NAME, _ASSIGNMENTS_NAME = "steps.png", "receptive-fields.png", "anchors-stage{}-{}.png"


def find_inspection_figures(directory: Path) -> list[Path]:
    """Return the existing paths that `write_inspection_figures` replaces or deletes."""
    patterns = _STAGES_NAME, _RECEPTIVE_FIELDS_NAME, _ASSIGNMENTS_NAME.format("?", "[ab]")
    return [path for pattern in patterns for path in directory.glob(pattern)]


def write_inspection_figures(directory: Path, inspection: "Inspection", image_names: Sequence[str]) -> list[Path]:
    """Write the figures into the existing `directory`, and return their paths.

    The caller must first check that the paths of `find_inspection_figures` may be replaced.
    """
    # These modules load torch, which that check does not need.
    from wamcli.visualization.activations import draw_assignments, draw_receptive_fields
    from wamcli.visualization.stages import draw_stages

    previous_paths, paths = find_inspection_figures(directory), [directory / _STAGES_NAME]
    draw_stages(paths[0], inspection.images, inspection.stages, inspection.status)
    if inspection.activations[0].receptive_fields:
        paths.append(directory / _RECEPTIVE_FIELDS_NAME)
        draw_receptive_fields(paths[-1], inspection.activations, image_names)
    for letter, record, image_name in zip("ab", inspection.activations, image_names, strict=True):
        for stage, assignments in enumerate(record.assignments, 1):
            paths.append(directory / _ASSIGNMENTS_NAME.format(stage, letter))
            title = f"Anchor assignments of AnchorCrossAttention, stage {stage}: {image_name}"
            draw_assignments(paths[-1], record.pixels, assignments, inspection.window_stride, title)
    for path in set(previous_paths).difference(paths):  # from a network with other layers
        path.unlink()
    return paths
