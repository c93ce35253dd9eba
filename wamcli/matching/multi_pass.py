"""The multi-pass pipeline: a first pass, a view search, further passes, the fine stage and match propagation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wamcli.geometry import compute_nominal_side
from wamcli.matching.alignment import select_supported, select_valid
from wamcli.matching.correspondences import Correspondences, select_one_per_cell
from wamcli.matching.estimation import estimate_two_view_geometry
from wamcli.matching.image_pyramid import ImagePair, ImagePyramid
from wamcli.matching.inference import InferenceEngine
from wamcli.matching.options import MultiPassOptions
from wamcli.matching.pass_scheduler import PairState, PassScheduler
from wamcli.matching.pipeline import NetworkInput
from wamcli.matching.propagation import propagate_matches
from wamcli.matching.results import PairResult, TwoViewEstimate
from wamcli.matching.single_pass import PassRequest, PassResult, run_fine_stage, run_pass
from wamcli.matching.stage_options import FineStageOptions, PropagationOptions
from wamcli.matching.stages import StageCallback
from wamcli.matching.verification import verify_fine_matches, verify_matches
from wamcli.matching.view_search import ViewSearch
from wamcli.matching.views import MAX_UPSCALE, AffineView, make_full_view


def _merge_matches(preferred: Correspondences, others: Correspondences, view0: AffineView) -> Correspondences:
    """Return `preferred`, then those of `others` whose first point is not within the same 2 px of `view0`."""
    merged = Correspondences.concatenate([preferred, others])
    return merged[np.union1d(np.arange(len(preferred)), select_one_per_cell(merged.points0, 2 * view0.sample_spacing))]


@dataclass(frozen=True)
class MultiPassPipeline:
    engine: InferenceEngine
    options: MultiPassOptions

    @property
    def decode_side(self) -> int:
        return self.options.max_resolution

    def _make_first_view(self, image: ImagePyramid) -> AffineView:
        size = self.options.network_size
        scale = (
            size / max(image.size)
            if self.options.is_size_exact
            else min(size / compute_nominal_side(image.size), MAX_UPSCALE)
        )
        return make_full_view(image.size, np.eye(2) * scale)

    def make_network_input(self, image: ImagePyramid) -> NetworkInput:
        view = self._make_first_view(image)
        return NetworkInput(image.render(view.view_from_image, view.size), view.view_from_image, 0)

    def match(self, images: ImagePair, on_stage: StageCallback) -> PairResult:
        options, states = self.options, list[PairState]()
        scheduler = PassScheduler(images, options, ViewSearch(self.engine, images, options), states, on_stage)

        def run_request(request: PassRequest) -> None:
            pass_result = run_pass(self.engine, images, request, options, on_stage)
            states.append(self._add_pass(states[-1] if states else None, pass_result, images))
            on_stage("verification", states[-1].matches[states[-1].estimate.inliers])

        first_views = self._make_first_view(images[0]), self._make_first_view(images[1])
        run_request(PassRequest(first_views, options.each_pass, use_cache=True))
        hypotheses = scheduler.search.search_upright() if scheduler.needs_view_search else []
        for request in scheduler.schedule_passes(hypotheses):
            run_request(request)

        state = states[-1]
        result = PairResult(state.matches, state.estimate)
        if options.fine_stage and scheduler.inlier_density < options.fine_stage.max_inlier_density:
            result = self._add_fine_matches(state, images, options.fine_stage, on_stage)
        if options.propagation and not (scheduler.has_few_outliers and scheduler.has_target_inliers):
            seeds = [result.matches for result in state.passes] + [hypothesis.matches for hypothesis in hypotheses]
            result = self._propagate(result, seeds, images, options.propagation, on_stage)
        return result

    def _add_pass(self, state: PairState | None, result: PassResult, images: ImagePair) -> PairState:
        matches = result.matches
        merged_passes: tuple[PassResult, ...] = ()
        if state:
            # Otherwise the earlier passes were at a wrong scale or rotation, and have only outliers to add.
            replacement_count = self.options.overlap_passes.replacement_ratio * len(state.matches)
            if state.estimate.is_verified or len(matches) <= replacement_count:
                matches, merged_passes = _merge_matches(matches, state.matches, result.views[0]), state.merged_passes
        estimate = verify_matches(matches, images, self.options.verification)
        return PairState((*(state.passes if state else ()), result), (*merged_passes, result), matches, estimate)

    def _add_fine_matches(
        self, state: PairState, images: ImagePair, options: FineStageOptions, on_stage: StageCallback
    ) -> PairResult:
        """Relief and illumination changes defeat alignment, which then leaves one plane and an ambiguous pose."""
        aligned, matches = PairResult(state.matches, state.estimate), state.matches
        candidate_count = sum(len(result.unaligned) for result in state.merged_passes)
        if candidate_count <= max(options.min_match_count, options.min_match_ratio * len(state.inliers)):
            return aligned
        for result in reversed(state.merged_passes):
            refined = run_fine_stage(self.engine, result.encodings, result.views, result.unaligned)
            matches = _merge_matches(matches, select_valid(refined, images), result.views[0])
        on_stage("fine", matches)
        verified = verify_fine_matches(aligned, matches, images, self.options.verification)
        on_stage("verification", verified.matches[verified.estimate.inliers])
        return verified

    def _propagate(
        self,
        result: PairResult,
        seed_sets: Sequence[Correspondences],
        images: ImagePair,
        options: PropagationOptions,
        on_stage: StageCallback,
    ) -> PairResult:
        seeds = select_supported(Correspondences.concatenate(seed_sets))
        matches = propagate_matches(images, result.matches, seeds, options, self.options.each_pass.local_affine)
        on_stage("surfaces", matches)
        if rejection := result.estimate.rejection:  # It stands, as matches also propagate between similar facades.
            return PairResult(matches, TwoViewEstimate.empty(len(matches), rejection))
        if (estimate := estimate_two_view_geometry(matches, images, self.options.verification.estimation)).is_verified:
            result = PairResult(matches, estimate)
        on_stage("verification", result.matches[result.estimate.inliers])
        return result
