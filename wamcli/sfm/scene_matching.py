"""Matching the pairs of a scene that the store lacks, and building its view graph."""

import json
import time
from collections.abc import Callable, Collection, Sequence

from wamcli.io.image_records import ImageRecord
from wamcli.process import release_free_memory
from wamcli.sfm.executors import Executor, RecordPair
from wamcli.sfm.graph_expansion import GraphExpander
from wamcli.sfm.options import DEFAULT_SFM_OPTIONS, SfmOptions, compute_options_digest
from wamcli.sfm.pair_matches import PairMatches
from wamcli.sfm.pair_selection import PairSelection, select_initial_pairs, to_index_pairs
from wamcli.sfm.progress import (
    MatchingPlan,
    PlanCallback,
    ProgressCallback,
    ProgressUpdate,
    ignore_plan,
    ignore_progress,
)
from wamcli.sfm.store import MatchStore
from wamcli.sfm.view_graph import IndexPair, Rankings, ViewGraph, order_pair

_PAIRS_PER_HEAP_TRIM = 16  # Cached encodings fragment the heap, which would otherwise grow with every pair.
_TIMED_PAIR_COUNT = 4


def match_missing_pairs(
    pairs: Sequence[RecordPair], store: MatchStore, executor: Executor, on_stored: Callable[[], None] = lambda: None
) -> list[int]:
    """Match and store the pairs that `store` lacks. Return the match count of every pair.

    A pair is matched in the order of its digests, so the result does not depend on the order in which it is given.
    """

    def store_pair(pair: RecordPair, matches: PairMatches) -> None:
        store.write_pair(*pair, matches)
        if not store.written_pair_count % _PAIRS_PER_HEAP_TRIM:
            release_free_memory()
        on_stored()

    missing_pairs = (sorted(pair, key=lambda record: record.digest) for pair in pairs if not store.has_pair(*pair))
    unique_pairs = {(first.digest, second.digest): (first, second) for first, second in missing_pairs}
    executor.match_pairs(unique_pairs.values(), store_pair)
    return [store.read_match_count(*pair) or 0 for pair in pairs]


class _IndexPairMatcher:
    """Matches pairs of indices into `records`, and reports progress against a total that grows with each call."""

    def __init__(self, records: Sequence[ImageRecord], store: MatchStore, executor: Executor) -> None:
        self._records, self._store, self._executor = records, store, executor
        self._completed_count = self._total_count = 0
        self.update_progress: ProgressUpdate = lambda _completed_count, _total_count: None

    def find_missing_pairs(self, pairs: Sequence[IndexPair]) -> list[IndexPair]:
        return [pair for pair in pairs if not self._store.has_pair(self._records[pair[0]], self._records[pair[1]])]

    def _count_pair(self) -> None:
        self._completed_count += 1
        self.update_progress(self._completed_count, self._total_count)

    def match_pairs(self, pairs: Sequence[IndexPair]) -> list[int]:
        self._total_count += len(self.find_missing_pairs(pairs))
        record_pairs = [(self._records[first], self._records[second]) for first, second in pairs]
        return match_missing_pairs(record_pairs, self._store, self._executor, self._count_pair)

    def estimate_remaining_seconds(self, missing_pairs: Sequence[IndexPair]) -> float:
        """Match a sample of `missing_pairs`, and extrapolate its duration to the others."""
        sample = missing_pairs[:: max(1, len(missing_pairs) // _TIMED_PAIR_COUNT)][: _TIMED_PAIR_COUNT + 1]
        self.match_pairs(sample[:1])  # The first pair also loads the kernels, so it is not timed.
        if len(sample) < 2:
            return 0.0
        start_time = time.monotonic()
        self.match_pairs(sample[1:])
        return (time.monotonic() - start_time) / (len(sample) - 1) * (len(missing_pairs) - len(sample))


def _find_ranked_pairs_among(
    digests: Collection[str], records: Sequence[ImageRecord], rankings: Rankings
) -> list[IndexPair]:
    pairs = {
        order_pair(image, candidate)
        for image, ranking in enumerate(rankings)
        for candidate in ranking
        if records[image].digest in digests and records[candidate].digest in digests
    }
    return sorted(pairs)


def match_scene(
    records: Sequence[ImageRecord],
    selection: PairSelection,
    rankings: Rankings,
    store: MatchStore,
    executor: Executor,
    options: SfmOptions = DEFAULT_SFM_OPTIONS,
    progress: ProgressCallback = ignore_progress,
    on_plan: PlanCallback = ignore_plan,
) -> ViewGraph:
    """Match the selected pairs of `records` into `store`. `rankings` may be empty unless `selection` is adaptive."""
    pair_matcher = _IndexPairMatcher(records, store, executor)
    excluded_pairs = to_index_pairs(records, selection.excluded)
    rankings = [
        [candidate for candidate in ranking if order_pair(image, candidate) not in excluded_pairs]
        for image, ranking in enumerate(rankings)
    ]

    # The images that an earlier run processed keep their pairs, so an added image costs only its own.
    excluded_names = sorted(sorted(records[image].name for image in pair) for pair in excluded_pairs)
    options_digest = compute_options_digest(options.retrieval, options.view_graph)
    blob_name = f"processed_images {options_digest} {json.dumps([selection.mode, excluded_names])}"
    processed_digests = set(json.loads(store.read_blob(blob_name) or "[]"))
    skipped_pairs = set(pair_matcher.find_missing_pairs(_find_ranked_pairs_among(processed_digests, records, rankings)))

    selected_pairs = select_initial_pairs(records, selection, rankings, options.view_graph) - excluded_pairs
    initial_pairs = sorted(selected_pairs - skipped_pairs if selection.mode == "auto" else selected_pairs)
    missing_pairs = pair_matcher.find_missing_pairs(initial_pairs)
    seconds = pair_matcher.estimate_remaining_seconds(missing_pairs)
    on_plan(MatchingPlan(len(initial_pairs), len(initial_pairs) - len(missing_pairs), seconds, selection.is_adaptive))

    graph = ViewGraph(len(records))
    with progress("Matching pairs") as pair_matcher.update_progress:
        expander = GraphExpander(graph, rankings, pair_matcher.match_pairs, options.view_graph)
        expander.add_pairs(initial_pairs)
        if selection.is_adaptive:
            expander.expand_poorly_connected_images()
            expander.bridge_components()
            expander.close_loops(skipped_pairs)
    graph.remove_doppelganger_edges(options.view_graph)
    store.write_blob(blob_name, json.dumps([record.digest for record in records]).encode())
    return graph
