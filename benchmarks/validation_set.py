"""Write the hard validation set, from scenes that are held out from the training of the bundled weights.

    python benchmarks/validation_set.py TRAINING_DIRECTORY labels OUTPUT

OUTPUT/pose is for `wam eval pose`, and OUTPUT/webcams for `wam eval homography`. Pairs are selected by geometry and
brightness, never by a matcher's result.
"""

import itertools
import sys
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from wamcli.geometry import fit_affine, get_size, is_inside, make_pixel_grid, warp_image
from wamcli.io.discovery import find_images
from wamcli.training.depth_views import DepthView
from wamcli.training.images import read_training_image
from wamcli.training.labels import load_labels
from wamcli.training.posed_scene import PosedScene

PAIRS_PER_CRITERION, PAIRS_PER_WEBCAM = 7, 5


class Difficulty(NamedTuple):
    log_scale_ratio: float
    viewing_angle: float  # degrees
    illumination_change: float  # norm of the log ratio of the mean colors


def measure_difficulty(view0: DepthView, view1: DepthView, scene_center: np.ndarray) -> Difficulty | None:
    """Return None if the overlap, the viewing angle or the scale ratio is out of range."""
    grid = make_pixel_grid(get_size(view0.pixels), 8)
    warped_grid = view0.transfer_points(grid, view1)
    is_covisible = is_inside(warped_grid, get_size(view1.pixels))
    rays = [(ray := scene_center - view.camera.position) / np.linalg.norm(ray) for view in (view0, view1)]
    angle = np.degrees(np.arccos(np.clip(rays[0] @ rays[1], -1, 1)))
    if is_covisible.sum() < 80 or not 6 < angle < 70:
        return None
    log_scale_ratio = abs(np.log(abs(np.linalg.det(fit_affine(grid[is_covisible], warped_grid[is_covisible]))))) / 2
    illumination_change = np.linalg.norm(np.log(view0.pixels.mean((0, 1)) / view1.pixels.mean((0, 1))))
    return Difficulty(log_scale_ratio, angle, float(illumination_change)) if log_scale_ratio < np.log(4.5) else None


def select_pairs(views: list[DepthView], scene_center: np.ndarray, rng: np.random.Generator) -> list[tuple[int, int]]:
    """Sample from the hardest quartile by each field of `Difficulty`, then from all remaining pairs."""
    candidates = {
        (index0, index1): difficulty
        for index0, index1 in itertools.combinations(range(len(views)), 2)
        if (difficulty := measure_difficulty(views[index0], views[index1], scene_center))
    }
    selected_pairs = []
    for field_index, fraction in ((0, 0.25), (1, 0.25), (2, 0.25), (0, 1)):
        hardest = sorted(candidates, key=lambda pair: -candidates[pair][field_index])[: int(fraction * len(candidates))]
        for index in rng.permutation(len(hardest))[:PAIRS_PER_CRITERION]:
            selected_pairs.append(hardest[index])
            del candidates[hardest[index]]
    return selected_pairs


def write_pose_pairs(scene: PosedScene, directory: Path, rng: np.random.Generator) -> None:
    (directory / "images").mkdir(parents=True, exist_ok=True)
    views = [scene.load_view(index) for index in range(len(scene.cameras))]
    pairs = select_pairs(views, np.median(scene.labels.points, axis=0), rng)
    lines = []
    for index0, index1 in pairs:
        cameras = scene.cameras[index0], scene.cameras[index1]
        poses = [np.r_[camera.cam_from_world, [[0, 0, 0, 1]]] for camera in cameras]
        matrices = [*(camera.intrinsic_matrix for camera in cameras), poses[1] @ np.linalg.inv(poses[0])]
        values = " ".join(f"{value:.9g}" for matrix in matrices for value in matrix.flat)
        lines.append(f"{index0}.png {index1}.png 0 0 {values}")
    (directory / "pairs.txt").write_text("\n".join(lines) + "\n")
    for index in set(itertools.chain(*pairs)):
        camera = scene.cameras[index]
        distortion = np.array([camera.radial_distortion, 0, 0, 0])
        undistorted = cv2.undistort(views[index].pixels, camera.intrinsic_matrix, distortion)
        Image.fromarray(undistorted).save(directory / "images" / f"{index}.png", compress_level=1)


def write_homography_pairs(paths: list[Path], directory: Path, rng: np.random.Generator) -> None:
    """Pair the brightest image of a webcam with its two darkest images, each under random homographies."""
    directory.mkdir(parents=True, exist_ok=True)
    *dark_images, brightest_image = sorted(map(read_training_image, paths), key=np.mean)
    Image.fromarray(brightest_image).save(directory / "1.png")
    size = get_size(brightest_image)
    corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], np.float32) * np.float32(size)
    for index in range(2, 2 + PAIRS_PER_WEBCAM):
        homography = cv2.getPerspectiveTransform(corners, np.float32(corners + rng.uniform(-0.15, 0.15, (4, 2)) * size))
        Image.fromarray(warp_image(dark_images[index % 2], homography, size)).save(directory / f"{index}.png")
        np.savetxt(directory / f"H_1_{index}", homography)


def main(root: Path, label_directory: Path, output_directory: Path) -> None:
    rng = np.random.default_rng(0)
    for name in (label_directory / "held-out.txt").read_text().split():
        if (root / "aligned" / name).is_dir():
            write_homography_pairs(find_images(root / "aligned" / name), output_directory / "webcams" / name, rng)
        else:
            scene = PosedScene(root, load_labels(label_directory / f"collections+{name}.0.npz"), None)
            write_pose_pairs(scene, output_directory / "pose" / name, rng)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
