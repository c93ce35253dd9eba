"""Image retrieval: a shortlist by global descriptors, reranked by overlap scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from wamcli.io.image_records import ImageRecord
from wamcli.sfm.image_cache import ImageCache
from wamcli.sfm.options import RetrievalOptions, compute_options_digest
from wamcli.sfm.progress import ProgressCallback, ignore_progress
from wamcli.sfm.retrieval_features import Vocabulary, compute_overlap_score
from wamcli.sfm.store import MatchStore
from wamcli.sfm.threads import run_in_threads
from wamcli.sfm.view_graph import IndexPair, order_pair


@dataclass(frozen=True)
class RetrievalIndex:
    records: Sequence[ImageRecord]
    vocabulary: Vocabulary
    global_descriptors: np.ndarray  # one row for each record
    options: RetrievalOptions

    @classmethod
    def build(cls, records: Sequence[ImageRecord], image_cache: ImageCache, options: RetrievalOptions) -> Self:
        sample = records[:: -(-len(records) // options.max_vocabulary_images)]
        vocabulary = Vocabulary.learn([image_cache.get_retrieval_features(record) for record in sample], options)
        descriptors = map(vocabulary.compute_global_descriptor, map(image_cache.get_retrieval_features, records))
        return cls(records, vocabulary, np.stack(list(descriptors)), options)

    def find_nearest(self, global_descriptor: np.ndarray, count: int) -> list[int]:
        """Return the indices of the `count` most similar records, in descending similarity."""
        return np.argsort(self.global_descriptors @ -global_descriptor, kind="stable")[:count].tolist()


def _load_overlap_score(
    pair: Sequence[ImageRecord], store: MatchStore, image_cache: ImageCache, options: RetrievalOptions
) -> float:
    first, second = sorted(pair, key=lambda record: record.digest)

    def compute_score() -> bytes:
        features = image_cache.get_retrieval_features(first), image_cache.get_retrieval_features(second)
        return repr(compute_overlap_score(*features, options)).encode()

    name = f"overlap {compute_options_digest(options)} {first.digest} {second.digest}"
    return float(store.read_or_compute_blob(name, compute_score))


def retrieve_images(
    index: RetrievalIndex, query: ImageRecord, count: int, store: MatchStore, image_cache: ImageCache
) -> list[int]:
    """Return the indices of the `count` records that are most similar to `query`, by descending overlap score."""
    global_descriptor = index.vocabulary.compute_global_descriptor(image_cache.get_retrieval_features(query))
    candidates, scores = index.find_nearest(global_descriptor, count), dict[int, float]()

    def load_score(candidate: int) -> float:
        return _load_overlap_score((query, index.records[candidate]), store, image_cache, index.options)

    run_in_threads(load_score, candidates, scores.__setitem__)
    return sorted(candidates, key=lambda candidate: -scores[candidate])


def rank_indexed_images(
    index: RetrievalIndex, store: MatchStore, image_cache: ImageCache, progress: ProgressCallback = ignore_progress
) -> list[list[int]]:
    """Rank, for each record, the records that are on its shortlist or have it on theirs, by overlap score."""
    pairs = dict.fromkeys(
        order_pair(image, candidate)
        for image, global_descriptor in enumerate(index.global_descriptors)
        for candidate in index.find_nearest(global_descriptor, index.options.shortlist_size + 1)
        if candidate != image
    )
    scores: dict[IndexPair, float] = {}

    def load_score(pair: IndexPair) -> float:
        return _load_overlap_score([index.records[image] for image in pair], store, image_cache, index.options)

    def collect_score(pair: IndexPair, score: float) -> None:
        scores[pair] = score
        update(len(scores), len(pairs))

    with progress("Ranking pairs") as update:
        run_in_threads(load_score, pairs, collect_score)
    rankings: list[list[int]] = [[] for _ in index.records]
    for first, second in sorted(pairs, key=lambda pair: -scores[pair]):
        rankings[first].append(second)
        rankings[second].append(first)
    return rankings
