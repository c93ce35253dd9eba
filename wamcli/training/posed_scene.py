"""Training pairs of real views of a reconstructed scene."""

from pathlib import Path

import numpy as np

from wamcli.geometry import get_size
from wamcli.io.files import compute_digest, replace_atomically
from wamcli.matching.packed_pyramid import GrayPyramid, build_pyramid
from wamcli.training.depth_views import DepthView, RadialCamera, interpolate_inverse_depth
from wamcli.training.images import read_training_image
from wamcli.training.labels import SceneLabels
from wamcli.training.pairs import TrainingPair, sample_posed_pair
from wamcli.training.stereo import STEREO_OPTIONS, STEREO_VERSION, estimate_inverse_depth


class PosedScene:
    """A pair source. Depth gives correspondences between any two views, including those too far apart to match."""

    def __init__(self, root: Path, labels: SceneLabels, depth_directory: Path | None) -> None:
        """Stereo depth is cached in `depth_directory`. If that is None, depth is interpolated from the 3D points."""
        self.root, self.labels, self.depth_directory = root, labels, depth_directory
        self.cameras = [
            RadialCamera(intrinsics[0], intrinsics[1:3], intrinsics[3], pose)
            for intrinsics, pose in zip(labels.cameras, labels.cam_from_world, strict=True)
        ]
        self._inverse_depths: dict[int, np.ndarray] = {}
        visibility, identity = labels.visibility.astype(np.float32), np.eye(len(self.cameras))
        shared_point_counts = (visibility @ visibility.T) * (1 - identity)
        self._is_covisible = shared_point_counts >= STEREO_OPTIONS.min_shared_points
        adjacency = self._is_covisible + identity
        # Sample pairs within two hops in the covisibility graph. High overlap makes a pair easy, so it counts less.
        overlap = shared_point_counts / np.median(visibility.sum(1))
        self._pair_weights = (adjacency @ adjacency > 0) / (1 + 4 * overlap) * (1 - identity)

    def _read_image(self, index: int) -> np.ndarray:
        return read_training_image(self.root / self.labels.image_names[index])

    def _get_observed_points(self, index: int) -> np.ndarray:
        return self.labels.points[self.labels.visibility[index]]

    def _select_stereo_neighbors(self, index: int) -> list[int]:
        """Rank the covisible views by shared point count, triangulation angle and relative scale."""
        target_angle, scores = STEREO_OPTIONS.target_triangulation_angle, {}
        for neighbor_index in np.flatnonzero(self._is_covisible[index]).tolist():
            cameras = self.cameras[index], self.cameras[neighbor_index]
            points = self.labels.points[self.labels.visibility[index] & self.labels.visibility[neighbor_index]]
            rays = np.array([points - camera.position for camera in cameras])
            distances = np.linalg.norm(rays, axis=2)
            angle = np.median(np.arccos((rays.prod(0).sum(1) / distances.prod(0)).clip(-1, 1)))
            scale = np.median(distances[0] / distances[1]) * cameras[1].focal_length / cameras[0].focal_length
            if angle > target_angle / 10:
                scores[neighbor_index] = len(points) * min(angle / target_angle, 1) ** 2 * min(scale, 1)
        return sorted(scores, key=scores.__getitem__, reverse=True)[: STEREO_OPTIONS.neighbor_view_count]

    def _interpolate_depth(self, index: int) -> np.ndarray:
        size = get_size(self._read_image(index))
        return interpolate_inverse_depth(self.cameras[index], self._get_observed_points(index), size)

    def compute_depth_key(self, index: int) -> str:
        """Return the stem of the file that caches the depth map of view `index`."""
        key = repr((STEREO_VERSION, self.labels.image_names[index])).encode() + self.labels.cam_from_world.tobytes()
        return compute_digest(key)

    def _load_stereo_depth(self, index: int, directory: Path) -> np.ndarray:
        """Compute the depth on a cache miss. Interpolated depth fills in if stereo is unreliable or has no neighbor."""
        path = directory / f"{self.compute_depth_key(index)}.npy"
        if not path.exists():
            inverse_depth = self._interpolate_depth(index)
            if neighbor_indices := self._select_stereo_neighbors(index):
                views = [
                    (GrayPyramid.from_levels(build_pyramid(self._read_image(view_index))), self.cameras[view_index])
                    for view_index in (index, *neighbor_indices)
                ]
                stereo_estimate = estimate_inverse_depth(views, self._get_observed_points(index))
                inverse_depth = np.where(np.isnan(stereo_estimate), inverse_depth, stereo_estimate)
            directory.mkdir(exist_ok=True)
            with replace_atomically(path) as temporary_path:
                np.save(temporary_path, inverse_depth)
        return np.load(path)

    def load_view(self, index: int) -> DepthView:
        if index not in self._inverse_depths:
            directory = self.depth_directory
            self._inverse_depths[index] = (
                self._load_stereo_depth(index, directory) if directory else self._interpolate_depth(index)
            )
        return DepthView(self._read_image(index), self.cameras[index], self._inverse_depths[index])

    def sample_pair(self, rng: np.random.Generator, size: int) -> TrainingPair | None:
        weights = self._pair_weights.ravel()
        if not weights.any():
            return None
        index0, index1 = divmod(rng.choice(len(weights), p=weights / weights.sum()), len(self.cameras))
        photometric_strength = 0.45 if self.labels.is_internet_collection else 0.8
        return sample_posed_pair(rng, (self.load_view(index0), self.load_view(index1)), size, photometric_strength)
