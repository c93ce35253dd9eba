"""Adding pairs to a view graph where it is poorly connected, guided by each image's ranking of the others."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from wamcli.sfm.options import ViewGraphOptions
from wamcli.sfm.view_graph import IndexPair, Rankings, ViewGraph, find_components, order_pair


@dataclass(frozen=True)
class GraphExpander:
    """Modifies `graph`. Pairs are matched in rounds, so that each round can run in parallel."""

    graph: ViewGraph
    rankings: Rankings
    match_pairs: Callable[[Sequence[IndexPair]], Sequence[int]]  # returns the match count of each pair
    options: ViewGraphOptions

    def add_pairs(self, pairs: Iterable[IndexPair]) -> bool:
        """Match the pairs that have not been attempted. Return whether there were any."""
        new_pairs = sorted(set(pairs) - self.graph.match_counts.keys())
        for pair, match_count in zip(new_pairs, self.match_pairs(new_pairs), strict=True):
            self.graph.add_pair(pair, match_count)
        return bool(new_pairs)

    def _find_unattempted_pair(
        self, image: int, candidates: Sequence[int], excluded_pairs: Collection[IndexPair] = ()
    ) -> IndexPair | None:
        pairs = (order_pair(image, candidate) for candidate in candidates)
        return next(
            (pair for pair in pairs if pair not in self.graph.match_counts and pair not in excluded_pairs), None
        )

    def _is_poorly_connected(self, image: int) -> bool:
        counts = self.graph.neighbors[image].values()
        strong_edge_count = sum(count >= self.options.min_strong_match_count for count in counts)
        return strong_edge_count < self.options.target_strong_edge_count

    def expand_poorly_connected_images(self) -> None:
        """Match each image with too few strong edges against the next images of its ranking."""
        while True:
            pairs = [
                self._find_unattempted_pair(image, ranking[: self.options.max_expansion_rank])
                for image, ranking in enumerate(self.rankings)
                if self._is_poorly_connected(image)
            ]
            if not self.add_pairs(filter(None, pairs)):
                return

    def bridge_components(self) -> None:
        """Match the best-ranked pairs that leave each connected component but the largest."""
        for _ in range(self.options.bridge_round_count):
            pairs = []
            for component in find_components(len(self.rankings), self.graph.edges)[1:]:
                members = set(component)
                ranked_pairs = sorted(
                    (rank, pair)
                    for image in component
                    for rank, candidate in enumerate(self.rankings[image])
                    if candidate not in members
                    and (pair := order_pair(image, candidate)) not in self.graph.match_counts
                )
                pair_count = self.options.bridges_per_round if len(component) > 1 else 1
                pairs += [pair for _, pair in ranked_pairs[:pair_count]]
            if not self.add_pairs(pairs):
                return

    def close_loops(self, excluded_pairs: Collection[IndexPair]) -> None:
        """Match similar images that are far apart in the graph, at most one pair per neighborhood in each round."""
        graph, options = self.graph, self.options
        for _ in range(options.loop_round_count):
            ranked_pairs = []
            for image, ranking in enumerate(self.rankings):
                nearby = graph.find_neighborhood(image, options.max_local_hops)
                candidates = [candidate for candidate in ranking[: options.max_loop_rank] if candidate not in nearby]
                if pair := self._find_unattempted_pair(image, candidates, excluded_pairs):
                    ranked_pairs.append((ranking.index(sum(pair) - image), pair))
            pairs, covered_images = [], set[int]()
            for _, pair in sorted(ranked_pairs):
                if covered_images.isdisjoint(pair):
                    pairs.append(pair)
                    covered_images |= graph.find_neighborhood(pair[0], 1) | graph.find_neighborhood(pair[1], 1)
            self.add_pairs(pairs)
