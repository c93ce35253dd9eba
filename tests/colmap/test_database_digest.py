"""Distinguishing edits of database.db from schema migrations, for digest versions 1 and 2."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.helpers import FAST_ARGUMENTS
from wamcli.colmap.database import is_unmodified_database

V1_SCENE = Path(__file__).parents[1] / "formats/v1/scene"
# The effect of COLMAP 4.3's migration, which has no release to test with.
MIGRATION_TO_4_3 = """
ALTER TABLE cameras ADD COLUMN source INTEGER;
UPDATE cameras SET source = iif(prior_focal_length, 3, 2);
ALTER TABLE cameras DROP COLUMN prior_focal_length;
""" + "".join(f"ALTER TABLE images DROP COLUMN prior_{name};" for name in ("qw", "qx", "qy", "qz", "tx", "ty", "tz"))
EDITS = [
    "INSERT INTO pose_priors VALUES (2, zeroblob(24), 1, NULL)",
    "UPDATE pose_priors SET position = zeroblob(24)",
    "UPDATE pose_priors SET position_covariance = zeroblob(72)",
    "DELETE FROM pose_priors",
    "UPDATE images SET prior_qw = 1 WHERE image_id = 2",
    "UPDATE images SET prior_tx = 1, prior_ty = 2, prior_tz = 3 WHERE image_id = 2",
    "UPDATE cameras SET prior_focal_length = 1",
    "UPDATE two_view_geometries SET qvec = zeroblob(32)",
    "ALTER TABLE images ADD COLUMN note TEXT DEFAULT 'blurry'",
    "CREATE TABLE notes (text)",
    "CREATE VIEW names AS SELECT name FROM images",
    "CREATE TABLE rigs (rig_id); INSERT INTO rigs VALUES (1)",
    "DROP TABLE matches",
    "DROP TABLE wam",
]


def execute_script(database_path, script):
    with closing(sqlite3.connect(database_path)) as database:
        database.executescript(script)


@pytest.fixture(scope="module")
def databases_by_version(wam, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("output")
    assert wam("colmap-import", V1_SCENE, "-o", output_directory, *FAST_ARGUMENTS).code == 0
    return {1: V1_SCENE / "database.db", 2: output_directory / "database.db"}


@pytest.fixture(params=[1, 2])
def version(request):
    return request.param


@pytest.fixture
def database_path(databases_by_version, version, tmp_path):
    return Path(shutil.copy(databases_by_version[version], tmp_path))


@pytest.mark.parametrize("statement", EDITS)
def test_digest_detects_edit(database_path, statement):
    assert is_unmodified_database(database_path)
    execute_script(database_path, statement)
    assert not is_unmodified_database(database_path)


def test_digest_ignores_pycolmap_migration_but_detects_added_prior(database_path):
    script = "import sys, pycolmap; pycolmap.Database.open(sys.argv[1]).close()"
    subprocess.run([sys.executable, "-c", script, database_path], check=True)
    assert is_unmodified_database(database_path)
    execute_script(database_path, "UPDATE pose_priors SET gravity = zeroblob(24)")
    assert not is_unmodified_database(database_path)


@pytest.mark.skipif(not shutil.which("colmap"), reason="requires the colmap executable on PATH")
def test_digest_ignores_colmap_executable_migration(database_path):
    subprocess.run(["colmap", "database_creator", "--database_path", database_path], check=True)
    assert is_unmodified_database(database_path)


def test_digest_ignores_colmap_4_3_migration_but_detects_calibration(database_path, version):
    if version == 1:  # Without the prior_ columns, a version 1 pose prior cannot be verified as unmodified.
        execute_script(database_path, "DELETE FROM pose_priors")
    execute_script(database_path, MIGRATION_TO_4_3)
    assert is_unmodified_database(database_path)
    execute_script(database_path, "UPDATE cameras SET source = 1")
    assert not is_unmodified_database(database_path)
