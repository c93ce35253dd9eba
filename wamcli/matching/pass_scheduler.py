"""The policy of the multi-pass pipeline: which pass runs next, given the results so far."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from wamcli.geometry import compute_distortion, compute_nominal_side
from wamcli.matching.alignment import select_supported
from wamcli.matching.correspondences import Correspondences
from wamcli.matching.image_pyramid import ImagePair
from wamcli.matching.options import MultiPassOptions
from wamcli.matching.planes import select_unrectified_plane
from wamcli.matching.results import TwoViewEstimate
from wamcli.matching.single_pass import PassRequest, PassResult
from wamcli.matching.stage_options import ContextRetryOptions, PlanePassOptions
from wamcli.matching.stages import StageCallback
from wamcli.matching.verification import verify_by_count
from wamcli.matching.view_search import ALL_ANGLES, RIGHT_ANGLES, ViewHypothesis, ViewSearch, select_best
from wamcli.matching.views import make_overlap_views


@dataclass(frozen=True)
class PairState:
    """The merged and verified result of the passes so far."""

    passes: tuple[PassResult, ...]
    merged_passes: tuple[PassResult, ...]  # those whose matches were not replaced by a much better pass
    matches: Correspondences
    estimate: TwoViewEstimate

    @cached_property
    def inliers(self) -> Correspondences:
        """The supported inliers, which alone steer the passes."""
        return select_supported(self.matches[self.estimate.inliers])

    def has_inlier_ratio(self, ratio: float) -> bool:
        return len(self.inliers) >= ratio * len(select_supported(self.matches))


@dataclass(frozen=True)
class PassScheduler:
    """Its generators yield requests. After each, the caller appends the new state to `states`."""

    images: ImagePair
    options: MultiPassOptions
    search: ViewSearch
    states: Sequence[PairState]
    on_stage: StageCallback

    @property
    def _state(self) -> PairState:
        return self.states[-1]

    @property
    def inlier_density(self) -> float:
        return len(self._state.inliers) / self.options.network_size

    @property
    def has_target_inliers(self) -> bool:
        return len(self._state.inliers) >= self.options.overlap_passes.target_inlier_count

    @property
    def has_few_outliers(self) -> bool:
        return self._state.has_inlier_ratio(self.options.overlap_passes.clean_inlier_ratio)

    @property
    def needs_view_search(self) -> bool:
        return self.inlier_density < self.options.view_search.max_inlier_density and not self.has_target_inliers

    def schedule_passes(self, hypotheses: Sequence[ViewHypothesis]) -> Iterator[PassRequest]:
        """Yield every pass after the first. `hypotheses` are those of the upright view search, if it ran."""
        best_hypothesis = select_best(hypotheses) if hypotheses else None
        yield from self._schedule_overlap_passes(best_hypothesis)
        if self.options.context_retry:
            yield from self._schedule_context_retry(self.options.context_retry)
        # Rotations cost the most and are needed the least, so they wait until the upright passes have failed.
        if best_hypothesis and (rotated := self._search_rotations(best_hypothesis.score)):
            yield from self._schedule_overlap_passes(rotated)
        if self.options.plane_passes:
            yield from self._schedule_plane_passes(hypotheses, self.options.plane_passes)

    def _make_request(self, seeds: Correspondences, margin: float, size_ratio: float = 1) -> PassRequest | None:
        """Return a pass on the region of `seeds`, or None if it would repeat the last pass."""
        sizes = self.images[0].size, self.images[1].size
        views = make_overlap_views(seeds, sizes, round(size_ratio * self.options.network_size), margin)
        change = max(
            float(compute_distortion((new.view_from_image @ old.image_from_view)[:2, :2]))
            for old, new in zip(self._state.passes[-1].views, views, strict=True)
        )
        return (
            None if change < self.options.overlap_passes.min_view_change else PassRequest(views, self.options.each_pass)
        )

    def _schedule_overlap_passes(self, hypothesis: ViewHypothesis | None) -> Iterator[PassRequest]:
        """The first pass starts from the inliers of `hypothesis`, if they are denser than the pair's."""
        options = self.options.overlap_passes
        seeds, margin, min_seed_count = self._state.inliers, options.margin, options.min_seed_count
        if hypothesis:
            estimate = verify_by_count(hypothesis.matches, self.images, self.options.verification)
            hypothesis, margin = (
                replace(hypothesis, matches=hypothesis.matches[estimate.inliers]),
                options.search_margin,
            )
            self.on_stage("search", hypothesis.matches)
            seeds = hypothesis.matches if hypothesis.score > self.inlier_density else seeds
        for index in range(options.max_pass_count):
            is_complete = self.has_target_inliers and (index > 0 or not hypothesis)
            if is_complete or len(seeds) < min_seed_count or not (request := self._make_request(seeds, margin)):
                return
            yield request
            seeds, margin, min_seed_count = self._state.inliers, options.margin, 2 * options.min_seed_count

    def _schedule_context_retry(self, options: ContextRetryOptions) -> Iterator[PassRequest]:
        if self.inlier_density >= options.max_inlier_density:
            return
        best_pass = max(self._state.passes, key=lambda result: len(select_supported(result.matches)))
        initial_count = len(self._state.inliers)
        yield PassRequest(best_pass.views, replace(self.options.each_pass, use_context=True), best_pass.encodings)
        if len(self._state.inliers) > options.min_inlier_gain * initial_count:
            yield from self._schedule_overlap_passes(None)

    def _estimate_scale(self) -> float | None:
        """Return the scale from image 0 to image 1 with both at one nominal side, if there are inliers."""
        side0, side1 = (compute_nominal_side(image.size) for image in self.images)
        return float(np.median(self._state.inliers.scales)) * side0 / side1 if len(self._state.inliers) else None

    def _search_rotations(self, upright_score: float) -> ViewHypothesis | None:
        options = self.options.view_search
        min_score = options.min_rotation_advantage * upright_score
        if self.inlier_density < options.max_rotation_inlier_density and upright_score < options.good_score:
            scale = 1 if options.rotates_at_equal_scale_only else None
            rotated = self.search.search_rotations(ALL_ANGLES, min_score, scale)
        elif upright_score < (1 if self.has_few_outliers else 2) * options.good_score:
            # An upside-down facade also matches upright, mostly with many outliers but at the correct scale.
            rotated = self.search.search_rotations(
                RIGHT_ANGLES, max(min_score, options.good_score), self._estimate_scale()
            )
        else:
            return None
        self.on_stage("search", None)
        return rotated

    def _schedule_plane_passes(
        self, hypotheses: Sequence[ViewHypothesis], options: PlanePassOptions
    ) -> Iterator[PassRequest]:
        """These find a second wall, a foreground object, or the correct row of windows."""
        overlap_options = self.options.overlap_passes
        for _ in range(options.max_pass_count):
            state = self._state
            has_many_inliers = (
                len(state.inliers) >= options.sufficient_target_ratio * overlap_options.target_inlier_count
            )
            if has_many_inliers and state.has_inlier_ratio(options.sufficient_inlier_ratio):
                return
            candidates = [select_supported(state.matches), *(hypothesis.matches for hypothesis in hypotheses)]
            view_pairs = [result.views for result in state.passes]
            seeds = select_unrectified_plane(Correspondences.concatenate(candidates), view_pairs, options)
            if len(seeds) < overlap_options.min_seed_count:
                return
            self.on_stage("search", seeds)
            if request := self._make_request(seeds, overlap_options.search_margin, options.size_ratio):
                yield request
