"""The reference pipeline: the paper's preprocessing, thresholds and fine stage, with none of our stages."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from wamcli.geometry import Size, get_size, make_pixel_grid, sample_nearest
from wamcli.matching.alignment import select_valid
from wamcli.matching.correspondences import Correspondences
from wamcli.matching.image_pyramid import ImagePair, ImagePyramid
from wamcli.matching.inference import EncodedView, InferenceEngine
from wamcli.matching.local_affine import fit_local_affines
from wamcli.matching.options import FilterName, ReferenceOptions
from wamcli.matching.pipeline import NetworkInput
from wamcli.matching.results import PairResult
from wamcli.matching.stage_options import LocalAffineOptions
from wamcli.matching.stages import StageCallback, ignore_stage
from wamcli.matching.verification import verify_matches
from wamcli.network.checkpoint import WeightSettings
from wamcli.network.model import CELL_SIZE


def compute_reference_size(size: Size, factor: float) -> Size:
    """Return `size` times `factor`, rounded down to whole cells."""
    width, height = (max(CELL_SIZE, round(factor * side) // CELL_SIZE * CELL_SIZE) for side in size)
    return width, height


def resize_bicubic(pixels: np.ndarray, size: Size) -> np.ndarray:
    return np.array(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC))


def resize_for_reference(pixels: np.ndarray, long_side: int) -> np.ndarray:
    return resize_bicubic(pixels, compute_reference_size(get_size(pixels), long_side / max(get_size(pixels))))


def make_reference_scale(resized_size: Size, original_size: Size) -> np.ndarray:
    """Return the 3x3 transform to original pixels. As in the paper, it is x * s, with no half-pixel term."""
    return np.diag([*np.divide(original_size, resized_size), 1])


def _encode_image(engine: InferenceEngine, image: ImagePyramid, long_side: int) -> tuple[EncodedView, np.ndarray]:
    pixels = resize_for_reference(image.decoded.pixels, long_side)
    size = get_size(pixels)
    scale, grid = make_reference_scale(size, image.size), make_pixel_grid(size, CELL_SIZE)
    cell_mask = None if image.mask is None else sample_nearest(image.mask, grid @ scale[:2, :2])
    return engine.encode(pixels, cell_mask, max(size)), scale


def match_reference(
    engine: InferenceEngine,
    images: ImagePair,
    long_side: int,
    filter: FilterName,
    on_stage: StageCallback = ignore_stage,
) -> Correspondences:
    """Return the network's fine matches in pyramid pixels, unverified."""
    (first, scale0), (second, scale1) = (_encode_image(engine, image, long_side) for image in images)
    on_stage("encoder", None)
    coarse = engine.match(first, second, filter, use_context=True, use_reference_thresholds=True)
    fitted, _ = fit_local_affines(
        coarse.cell_matches, LocalAffineOptions()
    )  # Tracks need the affines; nothing is dropped.
    on_stage("coarse", fitted.transform(scale0, scale1))
    matches = engine.refine(coarse.encodings, fitted, WeightSettings().fine_threshold).transform(scale0, scale1)
    on_stage("fine", matches)
    return matches


@dataclass(frozen=True)
class ReferencePipeline:
    engine: InferenceEngine
    options: ReferenceOptions

    @property
    def decode_side(self) -> None:
        return None

    def make_network_input(self, image: ImagePyramid) -> NetworkInput:
        pixels = resize_for_reference(image.decoded.pixels, self.options.network_size)
        size = get_size(pixels)
        return NetworkInput(pixels, np.linalg.inv(make_reference_scale(size, image.size)), max(size))

    def match(self, images: ImagePair, on_stage: StageCallback) -> PairResult:
        matches = match_reference(self.engine, images, self.options.network_size, self.options.filter, on_stage)
        matches = select_valid(matches, images)
        estimate = verify_matches(matches, images, self.options.verification)
        on_stage("verification", matches[estimate.inliers])
        return PairResult(matches, estimate)

    @torch.inference_mode()
    def match_resized(self, images: Sequence[np.ndarray], padded_side: int) -> Correspondences:
        """Match RGB arrays that a benchmark has resized itself. The confidence is the coarse stage's."""
        first, second = (self.engine.encode(image, padded_side=padded_side) for image in images)
        coarse = self.engine.match(first, second, self.options.filter, use_context=True, use_reference_thresholds=True)
        return self.engine.refine(
            coarse.encodings, coarse.cell_matches, WeightSettings().fine_threshold, keep_confidence=True
        )
