"""Affine view simulation: a search over scale, tilt and rotation, on cheap low-resolution encodings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from wamcli.geometry import compute_nominal_side, make_rotation
from wamcli.matching.alignment import align_matches, select_supported
from wamcli.matching.correspondences import Correspondences
from wamcli.matching.image_pyramid import ImagePair, ImagePyramid
from wamcli.matching.inference import InferenceEngine
from wamcli.matching.options import MultiPassOptions
from wamcli.matching.single_pass import match_coarse
from wamcli.matching.views import MAX_UPSCALE, AffineView, make_full_view, to_image_pixels


@dataclass(frozen=True)
class SimulatedView:
    scale: float  # relative to the first pass, whose encodings the search reuses
    x_stretch: float = 1.0
    rotation: float = 0.0  # radians


SimulatedPair = tuple[SimulatedView, SimulatedView]


def _add_swapped(*pairs: SimulatedPair) -> list[SimulatedPair]:
    return [ordered for pair in pairs for ordered in (pair, pair[::-1])]


# The network tolerates the gaps between these scales and rotations. Each view serves several pairs of views.
_FULL, _MEDIUM, _SMALL, _TINY = map(SimulatedView, (1, 0.625, 0.39, 0.26))
_SCALE_PAIRS = [(_MEDIUM, _MEDIUM), *_add_swapped((_MEDIUM, _SMALL), (_FULL, _SMALL), (_FULL, _TINY))]
_TILT_PAIRS = _add_swapped((_MEDIUM, replace(_MEDIUM, x_stretch=0.5)), (replace(_SMALL, x_stretch=2), _SMALL))
_ROTATED_SCALE_PAIRS = [(_SMALL, _SMALL), *_add_swapped((_MEDIUM, SimulatedView(0.35)), (_FULL, SimulatedView(0.28)))]
RIGHT_ANGLES = np.radians([90, -90, 180])
ALL_ANGLES = np.r_[RIGHT_ANGLES, np.radians([45, -45, 135, -135])]


@dataclass(frozen=True)
class ViewHypothesis:
    """Only aligned matches count: a wrong scale gives many locally consistent ones along skylines and edges."""

    matches: Correspondences  # supported, in pyramid pixels
    side: float  # px, of the smaller view; a larger view has more matches, correct or not

    @property
    def score(self) -> float:
        return len(self.matches) / self.side


def select_best(hypotheses: Sequence[ViewHypothesis]) -> ViewHypothesis:
    return max(hypotheses, key=lambda hypothesis: hypothesis.score)


class ViewSearch:
    def __init__(self, engine: InferenceEngine, images: ImagePair, options: MultiPassOptions) -> None:
        self._engine, self._images, self._options = engine, images, options.view_search
        self._size = min(max(options.network_size, self._options.min_size), self._options.max_size)
        self._pass_options = replace(
            options.each_pass, use_context=self._options.use_context, align_at_full_resolution=False
        )

    def _make_view(self, image: ImagePyramid, simulated: SimulatedView) -> AffineView:
        scale = min(simulated.scale * self._size / compute_nominal_side(image.size), 2 * MAX_UPSCALE)
        return make_full_view(image.size, scale * make_rotation(simulated.rotation) @ np.diag([simulated.x_stretch, 1]))

    def _evaluate(self, pair: SimulatedPair) -> ViewHypothesis:
        images, options = self._images, self._pass_options
        views = self._make_view(images[0], pair[0]), self._make_view(images[1], pair[1])
        first, second = (self._engine.encode_view(images[i], views[i], use_cache=not pair[i].rotation) for i in (0, 1))
        _, fitted, neighbor_counts = match_coarse(self._engine, (first, second), "mutual", options)
        matches = to_image_pixels(fitted[neighbor_counts >= options.local_affine.min_confident_neighbors], views)
        aligned, _ = align_matches(images, matches, (views[0].sample_spacing, views[1].sample_spacing), options)
        side = self._size * min(view.scale * view.x_stretch**0.5 for view in pair)
        return ViewHypothesis(select_supported(aligned), side)

    def search_upright(self) -> list[ViewHypothesis]:
        """Return the hypothesis of each scale; and of each tilt, unless a scale has twice the good score."""
        hypotheses = [self._evaluate(pair) for pair in _SCALE_PAIRS]
        if select_best(hypotheses).score < 2 * self._options.good_score:
            hypotheses += [self._evaluate(pair) for pair in _TILT_PAIRS]
        return hypotheses

    def search_rotations(self, angles: np.ndarray, min_score: float, scale: float | None) -> ViewHypothesis | None:
        """Return the best hypothesis above `min_score`, if any. `scale` is between the full views, if known."""
        best, pairs, max_aspect_ratio = None, _ROTATED_SCALE_PAIRS, self._options.max_diagonal_aspect_ratio
        if any(max(image.size) > max_aspect_ratio * min(image.size) for image in self._images):
            angles = angles[np.isin(angles, RIGHT_ANGLES)]
        if scale:
            pairs = [min(pairs, key=lambda pair: abs(np.log(scale * pair[1].scale / pair[0].scale)))]
        for angle in angles:
            # The smaller view is rotated, as it is cheaper to encode again.
            rotated_pairs = [
                (replace(first, rotation=angle), second)
                if first.scale < second.scale
                else (first, replace(second, rotation=-angle))
                for first, second in pairs
            ]
            candidate = select_best([self._evaluate(pair) for pair in rotated_pairs])
            if candidate.score > min_score:
                best, min_score = candidate, candidate.score
                if best.score > 3 * self._options.good_score:
                    break
        return best
