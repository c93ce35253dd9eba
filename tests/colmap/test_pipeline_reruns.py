"""Reruns of `wam colmap-import`: what is reused, what is recomputed, and what is never replaced."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from PIL import Image

from tests.helpers import FAST_ARGUMENTS
from tests.rendering import make_camera, save_room, save_view
from wamcli.sfm.image_cache import ImageCache
from wamcli.sfm.store import MatchStore

pytestmark = pytest.mark.usefixtures("two_threads")

KILL_AFTER_THREE_PAIRS_SCRIPT = """
import itertools, os, signal, sys
from wamcli.cli.app import main
from wamcli.sfm.store import MatchStore
write, count = MatchStore.write_pair, itertools.count(1)
MatchStore.write_pair = lambda *values: (write(*values), next(count) == 3 and os.kill(os.getpid(), signal.SIGKILL))
main(sys.argv[1:])
"""


@pytest.fixture(scope="module")
def finished_scene(wam, tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    save_room(directory / "images", [-15, -5, 5, 15])
    assert wam("colmap-import", directory, "--map", "--json", *FAST_ARGUMENTS).json["pairs_matched_now"] == 6
    return directory


@pytest.fixture
def scene(finished_scene, tmp_path):
    return shutil.copytree(finished_scene, tmp_path / "scene")


@pytest.fixture
def count_new_pairs(wam):
    return lambda *arguments: wam("colmap-import", *FAST_ARGUMENTS, "--json", *arguments).json["pairs_matched_now"]


def have_equal_databases(first, second):
    return (first / "database.db").read_bytes() == (second / "database.db").read_bytes()


def test_rerun_matches_nothing_and_writes_equal_database(count_new_pairs, scene, finished_scene):
    assert count_new_pairs(scene, "--map") == 0 and have_equal_databases(scene, finished_scene)


def test_rerun_after_sigkill_matches_only_unfinished_pairs(count_new_pairs, finished_scene, tmp_path):
    arguments = map(str, ["colmap-import", finished_scene, "-o", tmp_path, *FAST_ARGUMENTS])
    killed_process = subprocess.run(
        [sys.executable, "-c", KILL_AFTER_THREE_PAIRS_SCRIPT, *arguments], capture_output=True
    )
    assert killed_process.returncode == -9 and not (tmp_path / "database.db").exists()
    assert count_new_pairs(finished_scene, "-o", tmp_path) == 3 and have_equal_databases(tmp_path, finished_scene)


def test_rerun_after_full_disk_matches_only_unfinished_pairs(
    wam, count_new_pairs, finished_scene, tmp_path, monkeypatch
):
    write_pair, stored = MatchStore.write_pair, []

    def write_pair_until_disk_is_full(store, *values):
        if len(stored) == 2:
            store._execute("PRAGMA max_page_count = 1")  # SQLite then fails exactly as on a full disk.
        stored.append(write_pair(store, *values))

    with monkeypatch.context() as patch:
        patch.setattr(MatchStore, "write_pair", write_pair_until_disk_is_full)
        assert wam("colmap-import", finished_scene, "-o", tmp_path, "-q", *FAST_ARGUMENTS).is_input_error(
            "disk is full"
        )
    assert count_new_pairs(finished_scene, "-o", tmp_path) == 4 and have_equal_databases(tmp_path, finished_scene)


def test_database_is_independent_of_pair_order(count_new_pairs, finished_scene, tmp_path):
    lines = [f"{second}.png\t{first}.png\r\n\r\n" for first in (2, 0, 1) for second in range(3, first, -1)]
    (tmp_path / "pairs.txt").write_text("".join(lines), "utf-8-sig")
    assert count_new_pairs(finished_scene, "-o", tmp_path, "--pair-list", tmp_path / "pairs.txt") == 6
    assert have_equal_databases(tmp_path, finished_scene)


def test_rerun_matches_only_pairs_of_added_or_changed_images(count_new_pairs, scene, finished_scene):
    save_view(scene / "images/1.png", make_camera(-7, (320, 240)))
    assert count_new_pairs(scene) == 3 and not have_equal_databases(scene, finished_scene)
    save_view(scene / "images/new image.png", make_camera(0, (320, 240)))
    # The cameras fixate one point, which with this view is static enough to be probed by further pairs.
    assert count_new_pairs(scene, "--keep-static") == 4
    (scene / "images/0.png").rename(scene / "images/renamed.png")
    assert count_new_pairs(scene, "--keep-static") == 0


@pytest.mark.parametrize("change", [("--size", 192), ("--filter", "none"), ("--weights", None)])
def test_changed_settings_do_not_reuse_matches(count_new_pairs, scene, change, checkpoint):
    (scene / "pair.txt").write_text("0.png 1.png")
    assert count_new_pairs(scene, "--pair-list", scene / "pair.txt", change[0], change[1] or checkpoint) == 1


def test_excluded_pairs_are_not_written(wam, scene):
    (scene / "excluded.txt").write_text("1.png 0.png")
    assert (
        wam("colmap-import", scene, "--exclude", scene / "excluded.txt", "--json", *FAST_ARGUMENTS).json[
            "pairs_written"
        ]
        == 5
    )


def test_locked_store_is_input_error(wam, scene, finished_scene):
    with closing(MatchStore(scene / "wam-files/matches.sqlite", "")):
        assert wam("colmap-import", scene, "-q", *FAST_ARGUMENTS).is_input_error("another wam run")
    assert have_equal_databases(scene, finished_scene)


@pytest.mark.parametrize("statement", [None, "UPDATE cameras SET width = 7"])
def test_foreign_or_edited_database_requires_overwrite(wam, scene, statement):
    path = scene / "database.db"
    if not statement:
        path.unlink()
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(statement or "CREATE TABLE cameras (user_data)")
    original_content = path.read_bytes()
    assert (
        wam("colmap-import", scene, *FAST_ARGUMENTS).is_input_error(path, "--overwrite")
        and path.read_bytes() == original_content
    )
    assert (
        wam("colmap-import", scene, "--overwrite", *FAST_ARGUMENTS).code == 0 and path.read_bytes() != original_content
    )


@pytest.mark.parametrize("name", ["images.bin", "notes.txt"])
def test_modified_model_requires_overwrite(wam, scene, name):
    (scene / "sparse/0" / name).write_text("user_data")
    assert wam("colmap-import", scene, "--map", *FAST_ARGUMENTS).is_input_error(name, "--overwrite")
    assert (scene / "sparse/0" / name).read_text() == "user_data"


def test_store_of_newer_version_is_input_error(wam, scene):
    with closing(sqlite3.connect(scene / "wam-files/matches.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    assert wam("colmap-import", scene, "-q", *FAST_ARGUMENTS).is_input_error("newer wam")


def test_stale_outputs_are_moved(wam, scene):
    assert wam("colmap-import", scene, "--undistort", "--hloc", "--json", *FAST_ARGUMENTS).json["stale"] == []
    assert wam("colmap-import", scene, "--json", *FAST_ARGUMENTS).json["stale"] == []
    model = (scene / "sparse/0/images.bin").read_bytes()
    (scene / "hloc/notes.txt").write_text("user_data")
    save_view(scene / "images/new.png", make_camera(0, (320, 240)))
    result = wam("colmap-import", scene, *FAST_ARGUMENTS)
    assert result.code == 0 and all(
        f"warning: {scene / name}:" in result.err for name in ("sparse/0", "undistorted", "hloc")
    )
    assert not (scene / "sparse/0").exists() and not (scene / "undistorted").exists()
    assert [path.read_bytes() for path in scene.glob("wam-files/stale/*/sparse/0/images.bin")] == [model]
    assert (scene / "hloc/notes.txt").read_text() == "user_data"


def test_new_model_makes_undistorted_images_stale(wam, scene):
    assert wam("colmap-import", scene, "--undistort", *FAST_ARGUMENTS).code == 0
    [line] = wam("colmap-import", scene, "--mapper", "global", "--json", *FAST_ARGUMENTS).json["stale"]
    assert line.startswith(f"{scene / 'undistorted'}:") and (scene / "sparse/0").exists()


def test_input_list_in_output_directory_is_not_replaced(wam, scene):
    assert wam("colmap-import", scene, "--hloc", *FAST_ARGUMENTS).code == 0
    result = wam(
        "colmap-import", scene, "--hloc", "--pair-list", scene / "hloc/pairs.txt", "--overwrite", *FAST_ARGUMENTS
    )
    assert result.is_input_error("contains the input")


def test_image_edited_during_run_is_not_stored_under_former_digest(wam, finished_scene, scene, monkeypatch):
    path, output = scene / "images/3.png", scene / "new"
    content, preload = path.read_bytes(), ImageCache.preload_retrieval_features

    def preload_then_edit_image(image_cache, *arguments):
        errors = preload(image_cache, *arguments)
        Image.open(path).rotate(180).save(path)
        return errors

    with monkeypatch.context() as patch:
        patch.setattr(ImageCache, "preload_retrieval_features", preload_then_edit_image)
        assert wam("colmap-import", scene, "-o", output, "-q", *FAST_ARGUMENTS).is_input_error(
            path, "changed during this run"
        )
    path.write_bytes(content)
    assert wam("colmap-import", scene, "-o", output, *FAST_ARGUMENTS).code == 0 and have_equal_databases(
        output, finished_scene
    )
