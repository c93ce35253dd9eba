"""Builds the training and validation mixtures from the layout of a training directory."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from wamcli.errors import InputError
from wamcli.io.discovery import find_images
from wamcli.io.images import check_image
from wamcli.training.labels import load_labels
from wamcli.training.pair_sources import (
    AlignedPairs,
    CopyPastePairs,
    HomographyPairs,
    NegativePairs,
    NovelViewPairs,
    PairMixture,
    PairSource,
)
from wamcli.training.posed_scene import PosedScene


@dataclass(frozen=True, kw_only=True)
class SourceWeights:
    """Relative sampling weights. They are normalized over the sources that a directory provides."""

    homography: float = 0.2
    novel_view: float = 0.1
    aligned: float = 0.05
    posed: float = 0.62  # divided among the scenes by their view counts
    internet_view_factor: float = 2.5  # multiplies the view count of an internet collection
    copy_paste: float = 0.45
    negative: float = 0.05
    hard_negative: float = 0.05


TRAINING_WEIGHTS, VALIDATION_WEIGHTS = SourceWeights(), SourceWeights(homography=0.01)


def _is_depth_map(path: Path, all_paths: set[Path]) -> bool:
    return path.suffix == ".png" and any(path.with_suffix(suffix) in all_paths for suffix in (".webp", ".jpg", ".jpeg"))


def _create_positive_sources(
    root: Path, paths: Sequence[Path], scenes: Sequence[PosedScene], weights: SourceWeights
) -> list[tuple[PairSource, float]]:
    """Return the weighted sources of matching pairs that use only images in `paths`."""
    path_set = set(paths)
    depth_paths = {path for path in paths if path.is_relative_to(root / "depth") and _is_depth_map(path, path_set)}
    image_paths = [path for path in paths if path not in depth_paths]
    sources: list[tuple[PairSource, float]] = [(HomographyPairs(image_paths), weights.homography)]
    if paths_with_depth := [path for path in image_paths if path.with_suffix(".png") in depth_paths]:
        sources.append((NovelViewPairs(paths_with_depth), weights.novel_view))
    aligned_paths: dict[Path, list[Path]] = {}
    for path in image_paths:
        if path.is_relative_to(root / "aligned"):
            aligned_paths.setdefault(path.parent, []).append(path)
    if paths_by_camera := [camera_paths for camera_paths in aligned_paths.values() if len(camera_paths) > 1]:
        sources.append((AlignedPairs(paths_by_camera), weights.aligned))
    scenes = [scene for scene in scenes if all(root / name in path_set for name in scene.labels.image_names)]
    sizes = [
        len(scene.cameras) * (weights.internet_view_factor if scene.labels.is_internet_collection else 1)
        for scene in scenes
    ]
    return sources + [(scene, weights.posed * size / sum(sizes)) for scene, size in zip(scenes, sizes, strict=True)]


def _create_training_mixture(root: Path, paths: Sequence[Path], scenes: Sequence[PosedScene]) -> PairMixture:
    weights = TRAINING_WEIGHTS
    negatives = NegativePairs([path for path in paths if not path.is_relative_to(root / "depth")] or paths)
    sources = [*_create_positive_sources(root, paths, scenes, weights), (negatives, weights.negative)]
    if posed_sources := [(source, weight) for source, weight in sources if isinstance(source, PosedScene)]:
        # Most internet collections show landmarks, so two of them are harder to distinguish than two random images.
        collections = [scene for scene, _ in posed_sources if scene.labels.is_internet_collection]
        landmark_paths = [root / name for scene in collections for name in scene.labels.image_names]
        sources.append((CopyPastePairs(PairMixture(posed_sources)), weights.copy_paste))
        sources.append((NegativePairs(landmark_paths) if landmark_paths else negatives, weights.hard_negative))
    return PairMixture(sources, preload_paths=negatives.paths)


def load_pair_sources(
    root: Path, label_directory: Path | None, held_out_names: Sequence[str], depth_directory: Path | None = None
) -> tuple[PairMixture, PairMixture | None]:
    """Return the training and validation mixtures of the images under `root`.

    Images in a directory whose name is in `held_out_names` are used only for validation; without any, the second
    mixture is None. `depth_directory` caches the stereo depth of labeled scenes; None disables stereo.
    """
    paths = find_images(root)
    for path in paths:
        check_image(path)
    directory_names = {path: set(path.relative_to(root).parts[:-1]) for path in paths}
    if unknown_names := set(held_out_names).difference(*directory_names.values()):
        raise InputError(f"--hold-out {min(unknown_names)}: no image directory under {root} has that name")
    training_paths = [path for path in paths if directory_names[path].isdisjoint(held_out_names)]
    validation_paths = [path for path in paths if not directory_names[path].isdisjoint(held_out_names)]
    if not training_paths:
        raise InputError(f"{root}: contains no images to train on")
    label_paths = sorted(label_directory.glob("*.npz")) if label_directory else []
    scenes = [PosedScene(root, load_labels(path), depth_directory) for path in label_paths]
    if label_directory and not scenes:
        raise InputError(f"{label_directory}: contains no label files; create them with `wam label`")
    if missing_paths := {root / name for scene in scenes for name in scene.labels.image_names} - set(paths):
        raise InputError(f"{min(missing_paths)}: is labeled in {label_directory} but does not exist")
    training = _create_training_mixture(root, training_paths, scenes)
    if not validation_paths:
        return training, None
    return training, PairMixture(_create_positive_sources(root, validation_paths, scenes, VALIDATION_WEIGHTS))
