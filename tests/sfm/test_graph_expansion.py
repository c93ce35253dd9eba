"""Loop closure and bridging, on a ring of images."""

from wamcli.sfm.graph_expansion import GraphExpander
from wamcli.sfm.options import ViewGraphOptions
from wamcli.sfm.view_graph import ViewGraph, find_components

IMAGE_COUNT = 40


def compute_ring_distance(first, second):
    return min((first - second) % IMAGE_COUNT, (second - first) % IMAGE_COUNT)


def make_expander(match_pairs):
    rankings = [
        sorted(set(range(IMAGE_COUNT)) - {image}, key=lambda candidate: compute_ring_distance(image, candidate))
        for image in range(IMAGE_COUNT)
    ]
    return GraphExpander(ViewGraph(IMAGE_COUNT), rankings, match_pairs, ViewGraphOptions())


def test_close_loops_joins_ends_of_chain():
    expander = make_expander(lambda pairs: [200 * (compute_ring_distance(*pair) < 4) for pair in pairs])
    expander.add_pairs((image, image + 1) for image in range(IMAGE_COUNT - 1))
    expander.close_loops(())
    assert any(second - first > 30 for first, second in expander.graph.edges)
    assert len(expander.graph.match_counts) < 2 * IMAGE_COUNT


def test_bridge_components_connects_graph():
    expander = make_expander(lambda pairs: [200] * len(pairs))
    expander.add_pairs((image, image + 1) for image in range(IMAGE_COUNT - 1) if image != 25)
    expander.bridge_components()
    assert len(find_components(IMAGE_COUNT, expander.graph.edges)) == 1
