"""Samplers of training pairs, and their weighted mixture."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import cv2
import numpy as np

from wamcli.errors import InputError
from wamcli.geometry import get_size
from wamcli.training.copy_paste import paste_pair
from wamcli.training.depth_views import DEPTH_STRIDE, DepthView, RadialCamera, render_novel_view
from wamcli.training.images import MAX_CACHED_IMAGES, read_training_image
from wamcli.training.pairs import NO_MATCH, TrainingPair, sample_layered_pair, sample_posed_pair
from wamcli.training.posed_scene import PosedScene

MAX_SOURCE_DRAWS = 1000
MAX_ATTEMPTS_PER_SOURCE = 6


class PairSource(Protocol):
    def sample_pair(self, rng: np.random.Generator, size: int) -> TrainingPair | None:
        """Return two square crops of `size` pixels, or None if this attempt was rejected."""


@dataclass(frozen=True)
class HomographyPairs:
    """Synthetic pairs of one to three layers, each a single image under random homographies."""

    paths: Sequence[Path]

    def sample_pair(self, rng: np.random.Generator, size: int) -> TrainingPair:
        indices = rng.integers(len(self.paths), size=rng.integers(1, 4))
        images = [read_training_image(self.paths[index]) for index in indices]
        return sample_layered_pair(rng, [(image, image) for image in images], size, photometric_strength=1.0)


@dataclass(frozen=True)
class NegativePairs:
    """Images from two different directories. Without them, the context module learns to match by position alone."""

    paths: Sequence[Path]

    def sample_pair(self, rng: np.random.Generator, size: int) -> TrainingPair | None:
        paths = [self.paths[index] for index in rng.integers(len(self.paths), size=2)]
        if paths[0].parent == paths[1].parent:
            return None
        crop0, crop1 = (
            sample_layered_pair(rng, [(image, image)], size, photometric_strength=0.5).images[0]
            for image in map(read_training_image, paths)
        )
        return TrainingPair((crop0, crop1), lambda _index, points: np.full(points.shape, NO_MATCH))


@dataclass(frozen=True)
class AlignedPairs:
    """Pixel-aligned images of a static camera under different illumination."""

    paths_by_camera: Sequence[Sequence[Path]]

    def sample_pair(self, rng: np.random.Generator, size: int) -> TrainingPair:
        paths = self.paths_by_camera[int(rng.integers(len(self.paths_by_camera)))]
        image0, image1 = (read_training_image(paths[index]) for index in rng.choice(len(paths), 2, replace=False))
        return sample_layered_pair(rng, [(image0, image1)], size, photometric_strength=0.4)


def _read_depth_map(image_path: Path, image_shape: tuple[int, ...]) -> np.ndarray:
    """Return the depth at every `DEPTH_STRIDE`-th pixel, from the PNG beside `image_path`; NaN if unknown."""
    path = image_path.with_suffix(".png")
    stored = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_ANYDEPTH)
    if stored is None or np.abs(np.multiply(stored.shape, 2) - image_shape[:2]).max() > 1:
        raise InputError(f"{path}: expected a depth map of half the size of {image_path.name}")
    # Most holes are background that was occluded in one camera, so they take the largest depth nearby.
    filled = np.where(stored > 0, stored, cv2.dilate(stored, np.ones((15, 15), np.uint8)))
    depth = np.where(filled > 0, filled, np.nan).astype(np.float32)
    return cv2.GaussianBlur(depth, (3, 3), 0)[:: DEPTH_STRIDE // 2, :: DEPTH_STRIDE // 2]


@dataclass(frozen=True)
class NovelViewPairs:
    """Images with a half-size 16-bit depth map, each paired with a view rendered from a random pose."""

    paths: Sequence[Path]

    def sample_pair(self, rng: np.random.Generator, size: int) -> TrainingPair | None:
        path = self.paths[int(rng.integers(len(self.paths)))]
        image = read_training_image(path)
        depth = _read_depth_map(path, image.shape)
        # Any plausible focal length gives a consistent scene, so the true one is not needed.
        focal_length, principal_point = max(get_size(image)) * rng.uniform(0.8, 1.1), np.array(get_size(image)) / 2
        view = DepthView(
            image, RadialCamera(focal_length, principal_point, 0, np.eye(3, 4)), np.nanmedian(depth) / depth
        )
        rotation = cv2.Rodrigues(rng.normal(0, [0.17, 0.4, 0.05]).clip(-0.7, 0.7))[0]
        translation = np.array([0, 0, rng.uniform(0.85, 1.3)]) - rotation[:, 2]
        novel_view = render_novel_view(
            view, RadialCamera(focal_length, principal_point, 0, np.c_[rotation, translation])
        )
        return sample_posed_pair(rng, (view, novel_view), size, photometric_strength=0.9)


class PairMixture:
    """Samples each source with a probability proportional to its weight."""

    def __init__(
        self, weighted_sources: Sequence[tuple[PairSource, float]], preload_paths: Sequence[Path] = ()
    ) -> None:
        self.preload_paths = preload_paths
        self.sources = [source for source, _ in weighted_sources]
        weights = np.array([weight for _, weight in weighted_sources])
        self.probabilities = weights / weights.sum()

    def preload(self, thread_count: int) -> None:
        """Load `preload_paths` and the depth maps of the posed views, up to `MAX_CACHED_IMAGES` of each."""
        scenes = [source for source in self.sources if isinstance(source, PosedScene)]
        views = [(scene, index) for scene in scenes for index in range(len(scene.cameras))]
        with ThreadPoolExecutor(thread_count) as pool:
            deque(pool.map(read_training_image, self.preload_paths[:MAX_CACHED_IMAGES]), 0)
            deque(pool.map(lambda view: PosedScene.load_view(*view), views[:MAX_CACHED_IMAGES]), 0)

    def sample_pair(self, rng: np.random.Generator, size: int) -> TrainingPair:
        for _ in range(MAX_SOURCE_DRAWS):
            source = self.sources[rng.choice(len(self.sources), p=self.probabilities)]
            for _ in range(MAX_ATTEMPTS_PER_SOURCE):
                if pair := source.sample_pair(rng, size):
                    return pair
        raise InputError(
            "the labeled scenes give no pair of views that overlap enough; label them again, or drop --labels"
        )


@dataclass(frozen=True)
class CopyPastePairs:
    """Real labels lie mostly on the dominant plane. These pairs add a smaller region with independent motion."""

    real_pairs: PairMixture

    def sample_pair(self, rng: np.random.Generator, size: int) -> TrainingPair:
        background = self.real_pairs.sample_pair(rng, size)
        foreground = self.real_pairs.sample_pair(rng, round(size * rng.uniform(0.5, 0.7)))
        return paste_pair(rng, background, foreground)
