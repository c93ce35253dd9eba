"""Tracks and covisibility. A track is one 3D point, with at most one observation in each image."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from scipy.sparse import csr_array
from scipy.spatial import KDTree


@dataclass(frozen=True)
class Observations:
    """The observations of n tracks in one image."""

    track_ids: np.ndarray  # (n,) ascending
    points: np.ndarray  # (n, 2) float32, in the pixels of the upright original image

    def __len__(self) -> int:
        return len(self.track_ids)

    def __getitem__(self, selection: np.ndarray) -> Self:
        return type(self)(self.track_ids[selection], self.points[selection])

    @classmethod
    def empty(cls) -> Self:
        return cls(np.zeros(0, np.int32), np.zeros((0, 2), np.float32))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Of several observations of one track, the first is kept."""
        parts = [cls.empty(), *parts]
        track_ids = np.concatenate([part.track_ids for part in parts])
        points = np.concatenate([part.points for part in parts])
        return cls(track_ids, points)[np.unique(track_ids, return_index=True)[1]]


def find_shared_observations(first: Observations, second: Observations) -> np.ndarray:
    """Return the (n, 2) indices into `first` and `second` of the tracks that both observe."""
    return np.stack(np.intersect1d(first.track_ids, second.track_ids, assume_unique=True, return_indices=True)[1:], 1)


def compute_covisibility(track_ids: Sequence[np.ndarray]) -> csr_array:
    """Return the number of tracks that each two images share, given the ids that each image observes."""
    columns, row_starts = np.concatenate(track_ids), np.cumsum([0, *map(len, track_ids)])
    shape = len(track_ids), columns.max(initial=0) + 1
    visibility = csr_array((np.ones(len(columns), np.int32), columns, row_starts), shape)
    return visibility @ visibility.T


def rank_by_covisibility(track_ids: Sequence[np.ndarray], min_shared_count: int) -> list[list[int]]:
    """Return, for each image, the others that share at least `min_shared_count` tracks with it, by descending count."""
    covisibility, rankings = compute_covisibility(track_ids), []
    for image, (start, stop) in enumerate(pairwise(covisibility.indptr)):
        candidates, counts = covisibility.indices[start:stop], covisibility.data[start:stop]
        order = np.lexsort((candidates, -counts))
        rankings.append(candidates[order][(counts[order] >= min_shared_count) & (candidates[order] != image)].tolist())
    return rankings


def remove_redundant_two_view_tracks(
    observations: Sequence[Observations], target_long_track_count: int, radii: Sequence[float]
) -> list[Observations]:
    """Remove two-view tracks, which no third view can verify, except where longer tracks are sparse.

    One is kept if its two images share fewer than `target_long_track_count` longer tracks, or if neither image has a
    longer track within its entry of `radii`, in px.
    """
    track_ids = np.concatenate([image_observations.track_ids for image_observations in observations])
    images = np.repeat(np.arange(len(observations)), list(map(len, observations)))
    track_lengths = np.bincount(track_ids)
    two_view_indices = np.flatnonzero(track_lengths[track_ids] == 2)
    first, second = two_view_indices[np.argsort(track_ids[two_view_indices], kind="stable")].reshape(-1, 2).T
    is_kept, long_track_ids = np.ones(len(track_lengths), bool), []
    for image_observations, radius in zip(observations, radii, strict=True):
        is_long = track_lengths[image_observations.track_ids] > 2
        long_tracks, short_tracks = image_observations[is_long], image_observations[~is_long]
        distances, _ = KDTree(long_tracks.points).query(short_tracks.points, distance_upper_bound=radius)
        is_kept[short_tracks.track_ids] &= np.isinf(distances)
        long_track_ids.append(long_tracks.track_ids)
    if len(first):
        long_track_counts = compute_covisibility(long_track_ids)[images[first], images[second]]
        is_kept[track_ids[first]] |= long_track_counts < target_long_track_count
    return [image_observations[is_kept[image_observations.track_ids]] for image_observations in observations]
