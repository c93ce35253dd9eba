"""The view graph: a node for each image of a scene, and an edge for each verified pair."""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from wamcli.sfm.options import ViewGraphOptions

IndexPair = tuple[int, int]  # the indices of two images, in ascending order
Rankings = Sequence[Sequence[int]]  # for each image, the indices of other images, by descending expected overlap


def order_pair(first: int, second: int) -> IndexPair:
    return min(first, second), max(first, second)


def find_components(node_count: int, edges: Iterable[IndexPair]) -> list[list[int]]:
    """Return the connected components of a graph, largest first."""
    endpoints = np.array(list(edges), int).reshape(-1, 2)
    adjacency = coo_array((np.ones(len(endpoints)), endpoints.T), (node_count, node_count))
    _, labels = connected_components(adjacency, directed=False)
    order = np.argsort(labels, kind="stable")
    components = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    return sorted((component.tolist() for component in components), key=len, reverse=True)


class ViewGraph:
    def __init__(self, image_count: int) -> None:
        self.match_counts: dict[IndexPair, int] = {}  # of every attempted pair; 0 if it was not verified
        self.neighbors: list[dict[int, int]] = [{} for _ in range(image_count)]  # match counts by adjacent image

    @property
    def edges(self) -> list[IndexPair]:
        return sorted(pair for pair in self.match_counts if pair[1] in self.neighbors[pair[0]])

    def add_pair(self, pair: IndexPair, match_count: int) -> None:
        """Record an attempted pair, which becomes an edge if `match_count` is positive."""
        self.match_counts[pair] = match_count
        if match_count:
            self.neighbors[pair[0]][pair[1]] = self.neighbors[pair[1]][pair[0]] = match_count

    def remove_edges(self, pairs: Iterable[IndexPair]) -> None:
        for first, second in pairs:
            del self.neighbors[first][second], self.neighbors[second][first]

    def find_neighborhood(self, image: int, max_hops: int) -> set[int]:
        """Return the images within `max_hops` edges of `image`, including itself."""
        visited = frontier = {image}
        for _ in range(max_hops):
            frontier = {neighbor for node in frontier for neighbor in self.neighbors[node]} - visited
            visited = visited | frontier
        return visited

    def remove_doppelganger_edges(self, options: ViewGraphOptions) -> None:
        """Remove the weak edges between images that stronger edges put far apart: mostly two similar facades."""
        best_counts = [max(counts.values(), default=0) for counts in self.neighbors]
        edges = sorted(self.edges, key=lambda pair: -self.match_counts[pair])
        components = DisjointSet(range(len(self.neighbors)))
        self.neighbors = [{} for _ in self.neighbors]
        for first, second in edges:
            match_count = self.match_counts[first, second]
            min_loop_count = options.min_loop_match_ratio * min(best_counts[first], best_counts[second])
            if (
                components.merge(first, second)
                or match_count >= max(options.min_strong_match_count, min_loop_count)
                or second in self.find_neighborhood(first, options.max_local_hops)
            ):
                self.add_pair((first, second), match_count)
