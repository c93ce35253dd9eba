"""The public matcher and its result."""

import copy
import json
import os
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Self, get_args

import numpy as np
import torch

from wamcli.devices import select_device, uses_cuda_fast_path
from wamcli.errors import InputError
from wamcli.geometry import Size
from wamcli.io.files import compute_digest, compute_file_digest
from wamcli.io.images import ImageInput, read_image, read_mask
from wamcli.io.npz import write_signed_npz
from wamcli.io.outputs import check_output_file
from wamcli.kernels.precision import select_fastest_precision
from wamcli.matching.correspondences import Correspondences
from wamcli.matching.estimation import refine_estimate
from wamcli.matching.image_pyramid import ImagePair, ImagePyramid
from wamcli.matching.inference import InferenceEngine
from wamcli.matching.multi_pass import MultiPassPipeline
from wamcli.matching.options import (
    PRESETS,
    FilterName,
    MultiPassOptions,
    PipelineOptions,
    PresetName,
    check_network_size,
)
from wamcli.matching.pipeline import Pipeline
from wamcli.matching.reference import ReferencePipeline
from wamcli.matching.results import Geometry, PairResult, Rejection, TwoViewEstimate
from wamcli.matching.stage_options import RefinementOptions
from wamcli.matching.stages import StageCallback, ignore_stage
from wamcli.network.checkpoint import WeightSettings, load_weights
from wamcli.network.registry import download_weights, find_weights

MATCH_FILE_VERSION = 1
MIN_IMAGE_SIDE = 16
ALGORITHM_VERSION = 8  # Increment it when a change to the code, and not to an option, changes the matches.


@dataclass(frozen=True)
class Matches:
    """Points are (x, y) in the upright original images, with the center of the top-left pixel at (0, 0)."""

    keypoints0: np.ndarray  # (n, 2) float32
    keypoints1: np.ndarray  # (n, 2) float32
    confidence: np.ndarray  # (n,) float32, from 0 to 1
    inliers: np.ndarray  # (n,) bool; all false if no geometry was verified
    geometry: Geometry | None
    size0: Size  # (width, height)
    size1: Size
    rejection: str | None = None  # why no geometry was verified

    @classmethod
    def from_result(cls, result: PairResult, images: ImagePair) -> Self:
        transforms = [image.decoded.original_from_pixels for image in images]
        estimate = refine_estimate(*result, images, RefinementOptions())
        matches = result.matches.transform(*transforms)
        return cls(
            keypoints0=matches.points0.astype(np.float32),
            keypoints1=matches.points1.astype(np.float32),
            confidence=matches.confidence.astype(np.float32),
            inliers=estimate.inliers & estimate.is_verified,
            geometry=estimate.geometry.transform(*transforms) if estimate.is_verified and estimate.geometry else None,
            size0=images[0].decoded.size,
            size1=images[1].decoded.size,
            rejection=estimate.rejection.value if estimate.rejection else None,
        )

    def __len__(self) -> int:
        return len(self.confidence)

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write a NumPy `.npz` file, atomically. Replacing anything but an unmodified output needs `overwrite`."""
        check_output_file(Path(path), overwrite=overwrite)
        arrays = {
            "version": MATCH_FILE_VERSION,
            "keypoints0": self.keypoints0,
            "keypoints1": self.keypoints1,
            "confidence": self.confidence,
            "inliers": self.inliers,
            "size0": self.size0,
            "size1": self.size1,
        }
        if self.geometry:
            arrays[self.geometry.kind] = self.geometry.matrix
        write_signed_npz(Path(path), arrays)


def _resolve_options(
    preset: PresetName, size: int | None, filter: FilterName | None, settings: WeightSettings
) -> PipelineOptions:
    """Adapt a preset to the weights and the arguments, so that no stage has to inspect either."""
    options = PRESETS[preset]
    if isinstance(options, MultiPassOptions):
        options = options if settings.encoder_matches else options.with_context_in_every_pass()
        options = options.for_reference_weights() if settings.uses_reference_recipe else options
    options = options.with_network_size(size) if size else options
    return replace(options, filter=filter) if filter else options


def _create_pipeline(engine: InferenceEngine, options: PipelineOptions) -> Pipeline:
    if isinstance(options, MultiPassOptions):
        return MultiPassPipeline(engine, options)
    return ReferencePipeline(engine, options)


class Matcher:
    """Loads the weights once, then matches any number of pairs. Invalid arguments or images raise `InputError`.

    weights: a name from `wam weights`, or a file. size: the long side of the network's input, in px. filter: the
    preset's if None. device: "auto" (CUDA if available, else the CPU), or a torch device name.
    """

    def __init__(
        self,
        weights: str | os.PathLike[str] | None = None,
        preset: PresetName = "balanced",
        size: int | None = None,
        filter: FilterName | None = None,
        device: str = "auto",
    ) -> None:
        if preset not in PRESETS:
            raise InputError(f"preset {preset!r} is unknown; use one of: {', '.join(PRESETS)}")
        if filter is not None and filter not in get_args(FilterName):
            raise InputError(f"filter {filter!r} is unknown; use one of: {', '.join(get_args(FilterName))}")
        if size is not None:
            check_network_size(size)
        self.preset, self.device, self.weights = preset, select_device(device), find_weights(weights)
        download_weights(self.weights)
        self._weights_digest = compute_file_digest(self.weights.path)
        network, settings = load_weights(self.weights.path)
        self.options = _resolve_options(preset, size, filter, settings)
        is_low_precision = (
            self.options.allows_low_precision if self.device.type == "cpu" else uses_cuda_fast_path(self.device)
        )
        precision = select_fastest_precision(self.device) if is_low_precision else "float32"
        self.engine = InferenceEngine(network, settings, self.device, precision)
        self.pipeline = _create_pipeline(self.engine, self.options)

    def _copy(self, engine: InferenceEngine, options: PipelineOptions) -> Self:
        other = copy.copy(self)
        other.engine, other.device, other.options = engine, engine.device, options
        other.pipeline = _create_pipeline(engine, options)
        return other

    def with_options(self, options: PipelineOptions) -> Self:
        """Return a matcher that shares this one's engine, and so its precision and its encoding cache."""
        return self._copy(self.engine, options)

    def copy_to_device(self, device: torch.device) -> Self:
        network, engine = copy.deepcopy(self.engine.network), self.engine
        return self._copy(InferenceEngine(network, engine.settings, device, engine.precision), self.options)

    def replicate_on_devices(self) -> list[Self]:
        """Return this matcher; or, if its device is "cuda" without an index, a copy on each GPU."""
        count = torch.cuda.device_count() if self.device == torch.device("cuda") else 1
        return [self] if count == 1 else [self.copy_to_device(torch.device("cuda", index)) for index in range(count)]

    def compute_cache_key(self) -> str:
        """Return a digest of all that the matches depend on, besides the images, the device and the precision."""
        return compute_digest(json.dumps([ALGORITHM_VERSION, self._weights_digest, astuple(self.options)]).encode())

    def prepare_image(self, image: ImageInput, mask: ImageInput | None = None) -> ImagePyramid:
        """Decode `image` at the resolution that the pipeline uses."""
        decoded = read_image(image, self.pipeline.decode_side)
        device = self.device if uses_cuda_fast_path(self.device) else None
        return ImagePyramid(decoded, None if mask is None else read_mask(mask, decoded.size), device)

    @torch.inference_mode()
    def match_images(self, images: ImagePair, on_stage: StageCallback = ignore_stage) -> PairResult:
        """Match two results of `prepare_image`. The matches are in their pixels, and have local affines."""
        on_stage("reading", None)
        if min(*images[0].size, *images[1].size) < MIN_IMAGE_SIDE:
            on_stage("verification", Correspondences.empty())
            return PairResult(Correspondences.empty(), TwoViewEstimate.empty(0, Rejection.IMAGE_TOO_SMALL))
        return self.pipeline.match(images, on_stage)

    def match(
        self, a: ImageInput, b: ImageInput, mask0: ImageInput | None = None, mask1: ImageInput | None = None
    ) -> Matches:
        """Match two images: paths, or gray or RGB uint8 arrays. A mask has its image's size, and 0 means ignore."""
        images = self.prepare_image(a, mask0), self.prepare_image(b, mask1)
        return Matches.from_result(self.match_images(images), images)
