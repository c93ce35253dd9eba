"""One pass: coarse matching of a view of each image, local affine filtering, and subpixel alignment."""

from dataclasses import dataclass, replace

import numpy as np

from wamcli.matching.alignment import align_matches, is_textured, select_valid
from wamcli.matching.correspondences import Correspondences
from wamcli.matching.image_pyramid import ImagePair
from wamcli.matching.inference import CoarseMatches, EncodedPair, InferenceEngine
from wamcli.matching.local_affine import fit_local_affines
from wamcli.matching.options import FilterName, MultiPassOptions
from wamcli.matching.stage_options import PassOptions
from wamcli.matching.stages import StageCallback
from wamcli.matching.views import ViewPair, to_image_pixels


@dataclass(frozen=True)
class PassRequest:
    views: ViewPair
    options: PassOptions
    encodings: EncodedPair | None = None  # of `views`, if an earlier pass has them
    use_cache: bool = False  # for views that do not depend on the other image


@dataclass(frozen=True)
class PassResult:
    views: ViewPair
    encodings: EncodedPair  # after the context module, if it ran
    matches: Correspondences  # subpixel, in pyramid pixels
    unaligned: Correspondences  # candidates for the fine stage, at their cells in input px


def match_coarse(
    engine: InferenceEngine, encodings: EncodedPair, filter: FilterName, options: PassOptions
) -> tuple[CoarseMatches, Correspondences, np.ndarray]:
    """Return the coarse matches; the same, interpolated and with local affines; and their agreeing neighbor counts."""
    coarse = engine.match(*encodings, filter, options.use_context, options.use_reference_stages)
    interpolated = replace(coarse.cell_matches, points1=coarse.interpolated_points1)
    return coarse, *fit_local_affines(interpolated, options.local_affine)


def run_fine_stage(
    engine: InferenceEngine, encodings: EncodedPair, views: ViewPair, cell_matches: Correspondences
) -> Correspondences:
    """Return those of `cell_matches` that the network's fine stage accepts, in pyramid pixels."""
    return to_image_pixels(engine.refine(encodings, cell_matches, engine.settings.fine_threshold), views)


def run_pass(
    engine: InferenceEngine,
    images: ImagePair,
    request: PassRequest,
    pipeline_options: MultiPassOptions,
    on_stage: StageCallback,
) -> PassResult:
    views, options, encodings = request.views, request.options, request.encodings
    if encodings is None:
        first, second = (engine.encode_view(*pair, request.use_cache) for pair in zip(images, views, strict=True))
        encodings = first, second
        on_stage("encoder", None)

    coarse, fitted, neighbor_counts = match_coarse(engine, encodings, pipeline_options.filter, options)
    on_stage("coarse", to_image_pixels(coarse.cell_matches, views))
    is_consistent = neighbor_counts >= options.local_affine.min_neighbors
    consistent = to_image_pixels(fitted[is_consistent], views)
    on_stage("consistency", consistent)

    spacings = views[0].sample_spacing, views[1].sample_spacing
    target_count = (options.target_aligned_density or np.inf) * pipeline_options.network_size
    matches, indices = align_matches(images, consistent, spacings, options, target_count)
    on_stage("alignment", matches)

    is_unaligned = np.ones(len(fitted), bool)
    is_unaligned[np.flatnonzero(is_consistent)[indices]] = False
    cell_matches, unaligned = replace(fitted, points1=coarse.cell_matches.points1), Correspondences.empty()
    if options.use_reference_stages:
        refined = run_fine_stage(engine, coarse.encodings, views, cell_matches[is_unaligned])
        matches = Correspondences.concatenate([matches, refined])
        on_stage("fine", matches)
    elif fine_options := pipeline_options.fine_stage:
        is_confident = neighbor_counts >= options.local_affine.min_confident_neighbors
        is_confident &= fitted.confidence > fine_options.min_confidence
        min_contrast = pipeline_options.verification.estimation.min_contrast
        is_confident[is_consistent] &= is_textured(consistent, images, min_contrast)
        unaligned = cell_matches[is_unaligned & is_confident]
    return PassResult(views, coarse.encodings, select_valid(matches, images), unaligned)
