"""Finding false pairs by the rotations around the triangles of the view graph. Runs in the COLMAP subprocess."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from wamcli.colmap.cameras import Camera
from wamcli.colmap.relative_pose import PairPoints, estimate_relative_pose
from wamcli.geometry import compute_rotation_error
from wamcli.sfm.view_graph import IndexPair


@dataclass(frozen=True, kw_only=True)
class CycleOptions:
    threshold: float = 1.5  # units, of RANSAC
    max_sample_count: int = 60  # the matches from which a pair's rotation is estimated
    max_cycle_error: float = 25.0  # degrees; it allows for focal lengths that are only guessed.


def find_inconsistent_rotations(rotations: Mapping[IndexPair, np.ndarray], max_cycle_error: float) -> set[IndexPair]:
    """Return the pairs that contradict every triangle that they form with earlier pairs of `rotations`.

    The two images of such a pair stay connected through the third.
    """
    accepted, inconsistent_pairs = defaultdict[int, dict[int, np.ndarray]](dict), set()  # by source, then target
    for (first, second), rotation in rotations.items():
        third_images = accepted[first].keys() & accepted[second].keys()
        predictions = (accepted[third][second] @ accepted[first][third] for third in third_images)
        if third_images and all(compute_rotation_error(rotation, other) > max_cycle_error for other in predictions):
            inconsistent_pairs.add((first, second))
        else:
            accepted[first][second], accepted[second][first] = rotation, rotation.T
    return inconsistent_pairs


def find_inconsistent_pairs(
    pairs: Sequence[PairPoints], cameras: Sequence[Camera], options: CycleOptions
) -> set[IndexPair]:
    """Return the pairs that stronger pairs contradict, such as two wings of one building. `cameras` is by image."""
    rotations = {}
    for pair in sorted(pairs, key=lambda pair: -pair.match_count):
        pair_cameras = [cameras[image] for image in pair.pair]
        pose = estimate_relative_pose(pair.subsample(options.max_sample_count), pair_cameras, options.threshold)
        if pose is not None:
            rotations[pair.pair] = pose[:, :3]
    return find_inconsistent_rotations(rotations, options.max_cycle_error)
