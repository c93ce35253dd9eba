"""The match store's cache of decoded pairs."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np

from wamcli.matching.correspondences import Correspondences
from wamcli.sfm.pair_matches import PairMatches
from wamcli.sfm.store import MatchStore


def make_matches(count):
    return PairMatches(Correspondences.from_points(np.zeros((count, 2)), np.ones((count, 2)), np.ones(count)), None)


def test_read_pair_evicts_least_recently_used_and_returns_oversized_pairs(tmp_path, monkeypatch):
    monkeypatch.setattr("wamcli.sfm.store._PAIR_CACHE_BYTES", 2 * make_matches(1).nbytes)
    first, *others = (SimpleNamespace(digest=digest) for digest in "abcde")
    with closing(MatchStore(tmp_path / "matches.sqlite", "")) as store:
        for second, count in zip(others, (1, 1, 1, 100), strict=True):
            store.write_pair(first, second, make_matches(count))
        results = [store.read_pair(first, others[index]) for index in (0, 1, 0, 2, 3, 0, 1)]
    assert results[0] is results[2] is results[5] and results[1] is not results[6] and len(results[4]) == 100
