"""Coloring a model's 3D points. Runs in the COLMAP subprocess."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from wamcli.colmap.cameras import make_colmap_transform
from wamcli.colmap.model_writing import write_ply, write_reconstruction
from wamcli.geometry import sample_nearest, transform_points
from wamcli.io.image_records import ImageRecord

if TYPE_CHECKING:
    import pycolmap

_COLOR_SIDE_PX = 1000  # the size at which images are decoded


def _assign_point_colors(model: "pycolmap.Reconstruction", records: Sequence[ImageRecord]) -> None:
    """Set each 3D point to the mean color of its observations. COLMAP cannot decode HEIC and WebP images."""
    records_by_name = {record.name: record for record in records}
    point_ids = np.array(sorted(model.point3D_ids()))
    color_sums = np.zeros((len(point_ids), 4))
    for image in map(model.image, model.reg_image_ids()):
        observations, record = image.get_observation_points2D(), records_by_name[image.name]
        decoded = record.read_image(_COLOR_SIDE_PX)
        decoded_from_colmap = np.linalg.inv(make_colmap_transform(record.metadata) @ decoded.original_from_pixels)
        points = np.reshape([point.xy for point in observations], (-1, 2))
        colors = sample_nearest(decoded.pixels, transform_points(decoded_from_colmap, points))
        point_indices = np.searchsorted(point_ids, [point.point3D_id for point in observations])
        color_sums[point_indices] += np.c_[colors, np.ones(len(observations))]
    mean_colors = (color_sums[:, :3] / color_sums[:, 3:]).round().astype(np.uint8)
    for point_id, color in zip(point_ids.tolist(), mean_colors, strict=True):
        model.point3D(point_id).color = color


def write_colored_model(model_directory: Path, records: Sequence[ImageRecord], output_directory: Path) -> None:
    """Copy a model to `output_directory` with colored points, which are also written to `points.ply`."""
    import pycolmap

    model = pycolmap.Reconstruction(model_directory)
    _assign_point_colors(model, records)
    write_reconstruction(model, output_directory)
    write_ply(model, output_directory / "points.ply")
