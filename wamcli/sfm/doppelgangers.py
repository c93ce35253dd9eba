"""Removing the edges of a view graph that join similar structures: two buildings, or two facades of one.

Such a pair passes two-view verification. But if it were true, it would also match whatever else its images match with
their other neighbors, wherever the two overlap, and not only the portico or the windows that they have in common.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial import KDTree

from wamcli.geometry import transform_points
from wamcli.io.image_records import ImageRecord
from wamcli.matching.correspondences import Correspondences, select_one_per_cell
from wamcli.sfm.options import DoppelgangerOptions
from wamcli.sfm.point_transfer import to_pixels
from wamcli.sfm.store import MatchStore
from wamcli.sfm.view_graph import IndexPair, ViewGraph


@dataclass(frozen=True)
class EdgeEvidence:
    completeness: float
    confidence: float  # the median of its matches

    def is_sufficient(self, options: DoppelgangerOptions) -> bool:
        """A wide baseline lowers completeness too, but leaves the matches confident, as a similar facade does not."""
        is_confident = self.confidence >= options.min_confidence
        return self.completeness >= (options.min_confident_completeness if is_confident else options.min_completeness)


def compute_completeness(
    matches: Correspondences, matchable0: np.ndarray, matchable1: np.ndarray, radii: Sequence[float]
) -> float:
    """Return the ratio of the expected (n, 2) `matchable0` points that are near a match. `radii` are in px.

    A point is expected if the homography of `matches` maps it near one of `matchable1`.
    """
    if len(matches) < 4:
        return 0
    homography = cv2.findHomography(matches.points0, matches.points1, cv2.RANSAC, 1.5 * radii[1], maxIters=100)[0]
    if homography is None:
        return 0
    is_matched = KDTree(matches.points0).query(matchable0)[0] < radii[0]
    distances = KDTree(matchable1).query(np.nan_to_num(transform_points(homography, matchable0)))[0]
    return float(is_matched.sum() / max(1, (is_matched | (distances < radii[1])).sum()))


def measure_edges(
    records: Sequence[ImageRecord], graph: ViewGraph, store: MatchStore, options: DoppelgangerOptions
) -> dict[IndexPair, EdgeEvidence]:
    """An edge's completeness is the higher of its two directions', as an occluder lowers only one."""
    radii, matchable_points = [to_pixels(options.radius, record) for record in records], []
    for record, neighbors, radius in zip(records, graph.neighbors, radii, strict=True):
        parts = (store.read_pair(record, records[neighbor]).control_points.points0 for neighbor in neighbors)
        points = np.concatenate([np.zeros((0, 2)), *parts])
        matchable_points.append(points[select_one_per_cell(points, radius)] if len(points) else points)

    def measure_direction(first: int, second: int) -> float:
        if records[first].is_wide_angle or records[second].is_wide_angle:  # No homography predicts their overlap.
            return 1
        matches = store.read_pair(records[first], records[second]).control_points
        return compute_completeness(
            matches, matchable_points[first], matchable_points[second], (radii[first], radii[second])
        )

    def measure_edge(first: int, second: int) -> EdgeEvidence:
        confidence = np.median(store.read_pair(records[first], records[second]).control_points.confidence)
        return EdgeEvidence(max(measure_direction(first, second), measure_direction(second, first)), float(confidence))

    return {pair: measure_edge(*pair) for pair in graph.edges}


def remove_incomplete_edges(
    graph: ViewGraph, evidence: Mapping[IndexPair, EdgeEvidence], options: DoppelgangerOptions
) -> list[IndexPair]:
    """Keep an incomplete edge only between nearby images, or to attach a small cluster.

    Return the removed edges that joined what are now separate components.
    """
    edges = sorted(graph.edges, key=lambda pair: -evidence[pair].completeness)
    incomplete_edges = [pair for pair in edges if not evidence[pair].is_sufficient(options)]
    graph.remove_edges(incomplete_edges)
    clusters = DisjointSet(range(len(graph.neighbors)))
    for pair in graph.edges:
        clusters.merge(*pair)
    for pair in incomplete_edges:
        if min(map(clusters.subset_size, pair)) < options.min_cluster_size and clusters.merge(*pair):
            graph.add_pair(pair, graph.match_counts[pair])
    for pair in [pair for pair in incomplete_edges if pair[1] in graph.find_neighborhood(pair[0], options.max_hops)]:
        graph.add_pair(pair, graph.match_counts[pair])
    return [pair for pair in incomplete_edges if not clusters.connected(*pair)]
