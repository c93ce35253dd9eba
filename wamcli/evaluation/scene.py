"""The relative pose errors of a reconstruction against a reference model, over all image pairs."""

import itertools

from wamcli.colmap.model import SparseModel
from wamcli.evaluation.metrics import compute_pose_error
from wamcli.evaluation.pose import FAILURE_ERROR_DEGREES
from wamcli.geometry import compute_relative_pose


def compute_scene_errors(model: SparseModel | None, reference: SparseModel) -> list[float]:
    """Return the error in degrees for each image pair of `reference`. A pair with an unregistered image fails."""
    poses = dict(zip(model.names, model.cam_from_world, strict=True)) if model else {}
    pairs = itertools.combinations(zip(reference.names, reference.cam_from_world, strict=True), 2)
    return [
        compute_pose_error(compute_relative_pose(poses[name0], poses[name1]), compute_relative_pose(truth0, truth1))
        if name0 in poses and name1 in poses
        else FAILURE_ERROR_DEGREES
        for (name0, truth0), (name1, truth1) in pairs
    ]
