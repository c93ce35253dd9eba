"""The map in which queries are localized, and its file, map.npz."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from wamcli.colmap.model import SparseModel
from wamcli.errors import InputError
from wamcli.io.files import replace_atomically
from wamcli.io.npz import read_npz
from wamcli.localization.datasets import ReferenceModel
from wamcli.localization.options import MapOptions
from wamcli.sfm.options import RetrievalOptions, compute_options_digest
from wamcli.sfm.pair_selection import PairSelection
from wamcli.sfm.retrieval import RetrievalIndex
from wamcli.sfm.retrieval_features import Vocabulary
from wamcli.sfm.store import MatchStore
from wamcli.sfm.tracks import Observations

MAP_VERSION = 1


@dataclass(frozen=True)
class PointMap:
    """Our tracks, triangulated at the poses of a reference model."""

    model: SparseModel  # the reference's cameras and poses, with our points
    observations: list[Observations]  # for each image; the track ids index `model.points`
    index: RetrievalIndex

    @classmethod
    def from_reference(
        cls, reference: ReferenceModel, points: np.ndarray, observations: list[Observations], index: RetrievalIndex
    ) -> Self:
        point_indices = [image_observations.track_ids for image_observations in observations]
        return cls(replace(reference.model, points=points, point_indices=point_indices), observations, index)


def get_map_path(store: MatchStore) -> Path:
    """The map lies next to the store, whose lock protects both."""
    return store.path.with_name("map.npz")


def format_map_settings(store_settings: str, options: MapOptions) -> str:
    return f"{store_settings} {compute_options_digest(options)}"


def compute_map_key(settings: str, reference: ReferenceModel, selection: PairSelection) -> str:
    """The key is stored in map.npz, so the hashed text is part of that format."""
    cameras = ", ".join(
        f"Camera(model={camera.model!r}, size={camera.size}, params={camera.params},"
        f" focal_is_known={camera.has_prior_focal_length})"
        for camera in reference.model.cameras
    )
    digests = [record.digest for record in reference.records]
    text = f"({settings!r}, {digests}, [{cameras}], {sorted(selection.listed)})"
    return hashlib.sha256(text.encode() + reference.model.cam_from_world.tobytes()).hexdigest()


def has_unlabeled_map_of(store: MatchStore, reference: ReferenceModel, selection: PairSelection) -> bool:
    """Return whether the stored map is of `reference`, and from a release whose results have no model id.

    Those releases hashed the store's settings alone. A later map says nothing of the model that such results are in.
    """
    stored = read_npz(get_map_path(store), "key")
    keys = (compute_map_key(settings, reference, selection) for settings in store.list_settings())
    return stored is not None and str(stored["key"]) in keys


def read_map(path: Path, key: str, reference: ReferenceModel, options: RetrievalOptions) -> PointMap | None:
    """Return None if the file is missing, is corrupt or has another `key`."""
    header = read_npz(path, "version")
    if header and header["version"] > MAP_VERSION:
        raise InputError(f"{path}: was written by a newer wam; upgrade to use it")
    arrays = read_npz(path, "key", "points", "tracks", "keypoints", "ends", "whitening", "words", "summaries")
    if arrays is None or arrays["key"] != key:
        return None
    track_ids, keypoints = (np.split(arrays[name], arrays["ends"][:-1]) for name in ("tracks", "keypoints"))
    vocabulary = Vocabulary(arrays["whitening"], arrays["words"])
    index = RetrievalIndex(reference.records, vocabulary, arrays["summaries"], options)
    return PointMap.from_reference(reference, arrays["points"], list(map(Observations, track_ids, keypoints)), index)


def write_map(path: Path, key: str, point_map: PointMap) -> None:
    with replace_atomically(path) as temporary_path:
        np.savez(
            temporary_path,
            version=MAP_VERSION,
            key=key,
            points=point_map.model.points,
            tracks=np.concatenate(point_map.model.point_indices, dtype=np.int32),
            keypoints=np.concatenate([observations.points for observations in point_map.observations]),
            ends=np.cumsum(list(map(len, point_map.observations))),
            whitening=point_map.index.vocabulary.whitening,
            words=point_map.index.vocabulary.centroids,
            summaries=point_map.index.global_descriptors,
        )
