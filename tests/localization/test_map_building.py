"""Which stored results a change of options invalidates."""

import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from tests.rendering import save_model, save_room
from wamcli import Matcher
from wamcli.colmap.subprocess_runner import SubprocessRunner
from wamcli.localization.datasets import load_reference_model
from wamcli.localization.map_building import load_or_build_map
from wamcli.localization.options import MapOptions, TriangulationOptions
from wamcli.localization.point_map import has_unlabeled_map_of
from wamcli.sfm.options import PairMatchOptions, RetrievalOptions, SfmOptions, TrackBuildingOptions
from wamcli.sfm.pair_selection import PairSelection
from wamcli.sfm.resources import open_resources


@pytest.fixture(scope="module")
def build_map(tmp_path_factory):
    """Return a function that builds the map of two images, and returns the keys of the stored results by kind."""
    scene, matcher = tmp_path_factory.mktemp("scene"), Matcher(preset="fast", size=160, device="cpu")
    save_model(scene / "sparse/0", save_room(scene / "images", [-5, 5], (160, 120)))

    def build(output_directory, options):
        with open_resources(matcher, output_directory, options.sfm) as (store, image_cache, executor):
            load_or_build_map(reference, PairSelection(), store, image_cache, executor, colmap_runner, options)
            assert not has_unlabeled_map_of(store, reference, PairSelection())
        with closing(sqlite3.connect(store.path)) as database, np.load(store.path.with_name("map.npz")) as arrays:
            keys = {
                (name.split()[0], settings, name)
                for settings, name in database.execute("SELECT settings, name FROM notes")
            }
            return keys | set(database.execute("SELECT 'pairs', settings FROM pairs")) | {("map", str(arrays["key"]))}

    with closing(SubprocessRunner()) as colmap_runner:
        reference = load_reference_model(scene, colmap_runner)
        yield build


@pytest.fixture(scope="module")
def default_output(build_map, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("output")
    return output_directory, build_map(output_directory, MapOptions())


RETRIEVAL_KINDS = {"retrieval_features", "overlap", "processed_images"}


@pytest.mark.parametrize(
    ("options", "expected_kinds"),
    [
        (MapOptions(), set()),
        (MapOptions(triangulation=TriangulationOptions(min_angle=2)), {"map"}),
        (MapOptions(sfm=SfmOptions(track_building=TrackBuildingOptions(max_seed_count=200))), {"map", "tracks"}),
        (MapOptions(sfm=SfmOptions(retrieval=RetrievalOptions(feature_side=160))), {"map", *RETRIEVAL_KINDS}),
        (
            MapOptions(sfm=SfmOptions(pair_matches=PairMatchOptions(cells_per_side=45))),
            {"map", "tracks", "pairs", *RETRIEVAL_KINDS},
        ),
    ],
)
def test_changed_options_recompute_dependent_results(build_map, default_output, tmp_path, options, expected_kinds):
    output_directory, default_keys = default_output
    keys = build_map(shutil.copytree(output_directory, tmp_path / "output"), options)
    assert {key[0] for key in keys - default_keys} == expected_kinds
