"""Filtering tracks."""

import numpy as np

from wamcli.sfm.tracks import Observations, remove_redundant_two_view_tracks


def test_two_view_tracks_are_kept_only_where_long_tracks_are_sparse():
    track_ids, points = [[0, 1, 2, 4], [0, 1, 2, 4], [0, 1, 3], [3]], np.array([[0, 0]] * 4 + [[50, 0]])
    observations = [Observations(np.array(ids), points[ids]) for ids in track_ids]
    filtered = remove_redundant_two_view_tracks(observations, 2, [20] * 4)
    assert [part.track_ids.tolist() for part in filtered] == [[0, 1, 4], [0, 1, 4], [0, 1, 3], [3]]
