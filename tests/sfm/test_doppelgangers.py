"""Removing the edges that join similar structures."""

import numpy as np
import pytest

from wamcli.matching.correspondences import Correspondences
from wamcli.sfm.doppelgangers import EdgeEvidence, compute_completeness, remove_incomplete_edges
from wamcli.sfm.options import DoppelgangerOptions
from wamcli.sfm.view_graph import ViewGraph

CHAINS = dict.fromkeys([(0, 1), (1, 2), (3, 4), (4, 5)], 0.9)


@pytest.mark.parametrize(
    ("further_edges", "removed_edges", "false_links"),
    [
        ({(2, 3): 0.4}, [(2, 3)], [(2, 3)]),
        ({(2, 3): 0.8, (0, 5): 0.4}, [(0, 5)], []),  # two facades of one building
        ({(2, 3): 0.8, (0, 5): 0.8}, [], []),  # a loop closure
        ({(0, 2): 0.4}, [], []),  # a wide baseline
        ({(0, 6): 0.5, (3, 6): 0.4}, [(3, 6)], [(3, 6)]),  # A single image cannot bridge two clusters.
    ],
)
def test_incomplete_edges_are_removed_between_distant_images(further_edges, removed_edges, false_links):
    graph, completeness = ViewGraph(7), CHAINS | further_edges
    for pair in completeness:
        graph.add_pair(pair, 500)
    evidence = {pair: EdgeEvidence(value, 0.4) for pair, value in completeness.items()}
    assert remove_incomplete_edges(graph, evidence, DoppelgangerOptions()) == false_links
    assert sorted(completeness.keys() - graph.edges) == removed_edges


@pytest.mark.parametrize(("matched_width", "expected"), [(500, 1), (150, 0.32)])
def test_completeness_counts_only_the_overlap(matched_width, expected):
    points = np.random.default_rng(0).uniform(0, 1000, (4000, 2))
    matched = points[points[:, 0] < matched_width]
    matches = Correspondences.from_points(matched, np.add(matched, [500, 0]), np.ones(len(matched)))
    assert compute_completeness(matches, points, points, (20, 20)) == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize(
    ("completeness", "confidence", "expected"), [(0.6, 0.7, True), (0.6, 0.3, False), (0.3, 0.9, False)]
)
def test_confident_matches_excuse_only_moderate_incompleteness(completeness, confidence, expected):
    assert EdgeEvidence(completeness, confidence).is_sufficient(DoppelgangerOptions()) == expected
