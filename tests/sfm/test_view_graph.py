"""Filtering the view graph."""

from wamcli.sfm.options import ViewGraphOptions
from wamcli.sfm.view_graph import ViewGraph


def test_remove_doppelganger_edges_keeps_weak_bridges_and_local_edges():
    chain = {(image, image + 1): 1000 for image in range(9)}
    match_counts, graph = chain | {(0, 2): 50, (9, 10): 50, (0, 8): 600, (1, 5): 90}, ViewGraph(11)
    for pair, match_count in match_counts.items():
        graph.add_pair(pair, match_count)
    graph.remove_doppelganger_edges(ViewGraphOptions())
    assert match_counts.keys() - set(graph.edges) == {(1, 5)}
