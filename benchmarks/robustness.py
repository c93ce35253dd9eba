"""Measure the default matcher under rotation, scale, high resolution and night, and its false positives.

python -m benchmarks.robustness rotation IMAGE...
python -m benchmarks.robustness upscaling SCENE       (a scene of `wam eval pose`)
python -m benchmarks.robustness night SEQUENCES       (as for `wam eval homography`)
python -m benchmarks.robustness negatives TRAINING_DIR SEED [PAIR_COUNT]
python -m benchmarks.robustness doppelgangers TRAINING_DIR SEED [PAIR_COUNT]
"""

import itertools
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

import cv2
import numpy as np

from benchmarks.ablation import make_ablated_matchers
from wamcli import Matcher, Matches
from wamcli.evaluation.homography import read_homography_set
from wamcli.evaluation.metrics import compute_auc
from wamcli.evaluation.pose import read_pose_set, score_pose
from wamcli.geometry import get_size, make_affine, make_resize_transform, make_rotation, transform_points, warp_image
from wamcli.io.discovery import find_images
from wamcli.io.images import read_image
from wamcli.sfm.retrieval_features import RetrievalFeatures, Vocabulary, compute_overlap_score
from wamcli.sfm.view_graph import order_pair

MAX_RESIDUAL_PIXELS = 3  # of a correct match
MIN_CORRECT_COUNT = 100  # of a successful pair
MAX_BIAS_PIXELS = 0.1  # A rotation case with a larger mean residual is listed.
SCALES = (0.25, 0.5, 1, 2, 4)
UPSCALED_PIXEL_COUNT, UPSCALED_NOISE_LEVELS = 24e6, 4
OUTDOOR_SCENES = (
    *("south_building", "gerrard_hall", "tanks_courthouse", "campus_walk"),
    *("lund_street", "sakharov_square", "sceaux_castle"),
)
# Each style has its text, its origin as a ratio of the image size, and its font scale per pixel of image width.
OVERLAY_STYLES = {
    "caption": ("Holiday 2019 - photo by J. Fernandez, www.example.org", (0.02, 0.965), 1 / 920),
    "credit": ("(c) Example Press Agency", (0.52, 0.95), 1 / 900),
    "watermark": ("stockimages", (0.14, 0.55), 1 / 260),
}


def compute_correct_residuals(matches: Matches, second_from_first: np.ndarray) -> np.ndarray:
    """Return the (n, 2) residuals of the matches within `MAX_RESIDUAL_PIXELS` of the true homography."""
    residuals = matches.keypoints1 - transform_points(second_from_first, matches.keypoints0)
    return residuals[np.linalg.norm(residuals, axis=1) < MAX_RESIDUAL_PIXELS]


def measure_rotation(matcher: Matcher, *image_paths: Path) -> None:
    """Match each image to its rotated and scaled copies. The images' angles are staggered to cover the circle."""
    results = []
    for (index, path), scale, quadrant in itertools.product(enumerate(image_paths), SCALES, range(4)):
        image, degrees = read_image(path).pixels, 90 * (quadrant + index / len(image_paths))
        center = np.array(get_size(image)) / 2
        transform = make_affine(scale * make_rotation(np.radians(degrees)), center, center)
        matches = matcher.match(image, warp_image(image, transform, get_size(image)))
        residuals = compute_correct_residuals(matches, transform)
        bias = np.linalg.norm(residuals.mean(0)) if len(residuals) else np.inf
        results.append((len(residuals), bias))
        if len(residuals) < MIN_CORRECT_COUNT or bias > MAX_BIAS_PIXELS:
            print(f"{path.name}, scale {scale}, {degrees:.0f} degrees: {len(residuals)} matches, bias {bias:.3f} px")
    counts, biases = np.transpose(results)
    print(f"{len(results)} cases: at least {counts.min():.0f} correct matches; bias at most {biases.max():.3f} px")


def measure_upscaling(matcher: Matcher, scene_directory: Path) -> None:
    """Compare the pose AUC of a scene with that of its upscaled, noisy JPEG copy."""
    rng, error_rows = np.random.default_rng(0), []
    with tempfile.TemporaryDirectory() as directory:

        @cache
        def upscale_image(path: Path) -> Path:
            image, output_path = cv2.imread(str(path)), Path(directory, f"{path.stem}.jpg")
            assert image is not None, path
            scale = (UPSCALED_PIXEL_COUNT / np.prod(image.shape[:2])) ** 0.5
            size = np.round(np.multiply(get_size(image), scale)).astype(int)
            image = cv2.resize(image, size, interpolation=cv2.INTER_CUBIC)
            noise = UPSCALED_NOISE_LEVELS * rng.standard_normal(image.shape, np.float32)
            cv2.imwrite(str(output_path), cv2.add(image, noise, dtype=cv2.CV_8U), [cv2.IMWRITE_JPEG_QUALITY, 90])
            return output_path

        for pair in read_pose_set(scene_directory):
            original = matcher.match(*pair.images)
            upscaled = matcher.match(upscale_image(pair.images[0]), upscale_image(pair.images[1]))
            transform0 = make_resize_transform(original.size0, upscaled.size0)
            transform1 = make_resize_transform(original.size1, upscaled.size1)
            upscaled_pair = replace(pair, intrinsics=np.array([transform0, transform1]) @ pair.intrinsics)
            error_rows.append(
                [
                    score_pose(pair, original.keypoints0, original.keypoints1, 1),
                    score_pose(upscaled_pair, upscaled.keypoints0, upscaled.keypoints1, transform0[0, 0]),
                    score_pose(upscaled_pair, upscaled.keypoints0, upscaled.keypoints1, 1),
                ]
            )
        matches = matcher.match(pair.images[0], upscale_image(pair.images[0]))
    labels = "original", "upscaled, threshold scaled", "upscaled, 1 px"
    for label, errors in zip(labels, np.transpose(error_rows), strict=True):
        print(f"{label}: AUC@5 {compute_auc(errors, 5):.1f}")
    residuals = (matches.keypoints1 - transform_points(transform0, matches.keypoints0))[matches.inliers]
    print(f"an image against its upscaled copy: bias {np.linalg.norm(residuals.mean(0)):.3f} upscaled px")


def measure_night(matcher: Matcher, directory: Path) -> None:
    """Count correct matches on day-night pairs, also without the parts of the network that target such pairs."""
    pairs, matchers = read_homography_set(directory), make_ablated_matchers(matcher)
    for variant in ("all", "no fine stage", "encoder alone"):
        counts = sorted(
            len(compute_correct_residuals(matchers[variant].match(*pair.images), pair.second_from_first))
            for pair in pairs
        )
        success_count = sum(count >= MIN_CORRECT_COUNT for count in counts)
        print(
            f"{variant}: at least {MIN_CORRECT_COUNT} matches within {MAX_RESIDUAL_PIXELS} px on {success_count} pairs"
            f" of {counts}"
        )


def add_overlay(image: np.ndarray, style: str) -> np.ndarray:
    """Return `image` with a caption bar, a corner credit, or a translucent watermark across its middle."""
    (width, height), result = get_size(image), image.copy()
    if style == "caption":
        result[-height // 9 :] = 0
    text, (x_ratio, y_ratio), font_ratio = OVERLAY_STYLES[style]
    origin = int(x_ratio * width), int(y_ratio * height)
    cv2.putText(result, text, origin, cv2.FONT_HERSHEY_SIMPLEX, font_ratio * width, (255, 255, 255), 2, cv2.LINE_AA)
    return cv2.addWeighted(result, 0.6, image, 0.4, 0) if style == "watermark" else result


def sample_negative_pairs(root: Path, pair_count: int, seed: int) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield a category and two images of different scenes. Half are two facades, two rooms, or have one overlay."""
    rng = np.random.default_rng(seed)
    scenes = [find_images(directory) for directory in sorted((root / "collections").iterdir())]
    datasets = {
        name: find_images(root / "photos" / name) for name in ("coco", "cmp_facades", "labelmefacade", "houses")
    }
    rooms = sorted((root / "depth" / "nyu_singles").glob("*.webp"))
    for pair_index in range(pair_count):
        scene0, scene1 = (scenes[index] for index in rng.choice(len(scenes), 2, replace=False))
        categories = [
            ("any", (scene0, datasets["coco"])),
            ("facades", (datasets["cmp_facades"], datasets["labelmefacade"] + scene1)),
            ("any", (scene0, scene1)),
            ("rooms", (rooms, datasets["houses"])),
            ("any", (datasets["labelmefacade"], rooms)),
            ("overlay", (scene0, scene1)),
        ]
        cycle_index, category_index = divmod(pair_index, len(categories))
        category, pools = categories[category_index]
        images = [read_image(pool[rng.integers(len(pool))]).pixels for pool in pools]
        if category == "overlay":
            style = list(OVERLAY_STYLES)[cycle_index % len(OVERLAY_STYLES)]
            images = [add_overlay(image, style) for image in images]
        yield category, images[0], images[1]


def find_doppelganger_pairs(matcher: Matcher, root: Path, pair_count: int, seed: int) -> list[tuple[Path, Path]]:
    """Return the pairs of different scenes that VLAD retrieval and reranking score highest. No image is repeated."""
    rng = np.random.default_rng(seed)
    sample_sizes = dict.fromkeys(sorted((root / "collections").iterdir()), 12)
    sample_sizes |= {root / "scenes" / name: 20 for name in OUTDOOR_SCENES}
    sample_sizes |= {root / "photos" / name: 70 for name in ("cmp_facades", "labelmefacade", "facades_day_night")}
    paths, scene_names = [], []
    for directory, sample_size in sample_sizes.items():
        candidate_paths = find_images(directory)
        for index in rng.permutation(len(candidate_paths))[:sample_size]:
            paths.append(candidate_paths[index])
            scene_names.append(str(directory))
    features = [RetrievalFeatures.extract(matcher.engine, matcher.prepare_image(path)) for path in paths]
    descriptors = np.stack(list(map(Vocabulary.learn(features[::3]).compute_global_descriptor, features)))
    is_same_scene = np.array(scene_names)[:, None] == np.array(scene_names)
    neighbors = np.argsort(np.where(is_same_scene, 1, -descriptors @ descriptors.T))[:, :2]
    candidates = sorted({order_pair(index, other) for index, row in enumerate(neighbors.tolist()) for other in row})
    candidates.sort(key=lambda pair: -compute_overlap_score(features[pair[0]], features[pair[1]]))
    selected_pairs: list[tuple[Path, Path]] = []
    for index0, index1 in candidates:
        if {paths[index0], paths[index1]}.isdisjoint(itertools.chain(*selected_pairs)):
            selected_pairs.append((paths[index0], paths[index1]))
    return selected_pairs[:pair_count]


def print_false_positives(results: Iterable[tuple[object, Matches]]) -> None:
    """Print the index, label, inlier count and match count of each verified pair."""
    rows = [(index, label, int(matches.inliers.sum()), len(matches)) for index, (label, matches) in enumerate(results)]
    verified_rows = [row for row in rows if row[2]]
    print(f"{len(verified_rows)} of {len(rows)} pairs of different scenes were verified: {verified_rows}")


def measure_negatives(matcher: Matcher, root: Path, seed: int, pair_count: int = 200) -> None:
    pairs = sample_negative_pairs(root, pair_count, seed)
    print_false_positives((category, matcher.match(image0, image1)) for category, image0, image1 in pairs)


def measure_doppelgangers(matcher: Matcher, root: Path, seed: int, pair_count: int = 60) -> None:
    pairs = find_doppelganger_pairs(matcher, root, pair_count, seed)
    print_false_positives((pair, matcher.match(*pair)) for pair in pairs)


MEASUREMENTS: dict[str, Callable[..., None]] = {
    "rotation": measure_rotation,
    "upscaling": measure_upscaling,
    "night": measure_night,
    "negatives": measure_negatives,
    "doppelgangers": measure_doppelgangers,
}


def main(name: str, *arguments: str) -> None:
    MEASUREMENTS[name](Matcher(), *(int(argument) if argument.isdigit() else Path(argument) for argument in arguments))


if __name__ == "__main__":
    main(*sys.argv[1:])
