"""COLMAP's database, in a schema that every COLMAP version from 3.8 to 4.2 opens.

It is written with plain SQL, because each pycolmap writes only the schema of its version.
"""

import shutil
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np

from wamcli.colmap.cameras import Camera, CameraAssignment, make_colmap_transform
from wamcli.colmap.database_digest import compute_database_digest, matches_v1_digest
from wamcli.errors import InputError
from wamcli.geometry import transform_points
from wamcli.io.files import replace_atomically
from wamcli.io.image_records import ImageRecord
from wamcli.sfm.store import translate_sqlite_errors
from wamcli.sfm.tracks import Observations
from wamcli.sfm.two_view import TwoViewGeometry

DATABASE_VERSION = 2
_APPLICATION_ID = b"WAMD"  # SQLite's application id, at bytes 68 to 71 of the file
_PAIR_ID_BASE = 2147483647  # pair_id = _PAIR_ID_BASE * image_id1 + image_id2
_CALIBRATED, _UNCALIBRATED, _PLANAR_OR_PANORAMIC = 2, 3, 6  # two_view_geometries.config
_WGS84 = 0  # pose_priors.coordinate_system
_ARRAY_COLUMNS = "rows INTEGER NOT NULL, cols INTEGER NOT NULL, data BLOB"
_IMAGE_KEY = "image_id INTEGER PRIMARY KEY NOT NULL REFERENCES images (image_id) ON DELETE CASCADE"
# COLMAP 3.8 reads GPS from the prior_ columns; 3.10 to 3.13 read `pose_priors`, which 4.x migrates to its schema.
_SCHEMA = f"""
PRAGMA application_id = {int.from_bytes(_APPLICATION_ID)};
PRAGMA user_version = 3800;
CREATE TABLE cameras (camera_id INTEGER PRIMARY KEY AUTOINCREMENT NOT NULL, model INTEGER NOT NULL,
    width INTEGER NOT NULL, height INTEGER NOT NULL, params BLOB, prior_focal_length INTEGER NOT NULL);
CREATE TABLE images (image_id INTEGER PRIMARY KEY AUTOINCREMENT NOT NULL, name TEXT NOT NULL UNIQUE,
    camera_id INTEGER NOT NULL REFERENCES cameras (camera_id), prior_qw REAL, prior_qx REAL, prior_qy REAL,
    prior_qz REAL, prior_tx REAL, prior_ty REAL, prior_tz REAL);
CREATE TABLE pose_priors ({_IMAGE_KEY}, position BLOB, coordinate_system INTEGER NOT NULL, position_covariance BLOB);
CREATE TABLE keypoints ({_IMAGE_KEY}, {_ARRAY_COLUMNS});
CREATE TABLE descriptors ({_IMAGE_KEY}, {_ARRAY_COLUMNS});
CREATE TABLE matches (pair_id INTEGER PRIMARY KEY NOT NULL, {_ARRAY_COLUMNS});
CREATE TABLE two_view_geometries (pair_id INTEGER PRIMARY KEY NOT NULL, {_ARRAY_COLUMNS}, config INTEGER NOT NULL,
    F BLOB, E BLOB, H BLOB, qvec BLOB, tvec BLOB);
CREATE TABLE wam (version INTEGER NOT NULL, digest TEXT NOT NULL);
"""


def _has_application_id(path: Path) -> bool:
    """Read the header directly, because opening another program's file with SQLite could modify it."""
    with path.open("rb") as file:
        return file.read(72)[68:] == _APPLICATION_ID


def _read_version_and_digest(path: Path) -> tuple[int, str] | None:
    """Return the version and the digest that `wam` recorded in the database, or None if there are none."""
    with suppress(OSError, sqlite3.DatabaseError):
        if _has_application_id(path):
            with closing(sqlite3.connect(path)) as database:
                return database.execute("SELECT version, digest FROM wam").fetchone()
    return None


def read_content_digest(path: Path) -> str | None:
    """Return the content digest of the database, or None if the file is missing or `wam` did not write it."""
    version_and_digest = _read_version_and_digest(path)
    if version_and_digest is None or version_and_digest[0] > 1:
        return version_and_digest[1] if version_and_digest else None
    with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(path)) as database:
        return compute_database_digest(database)
    return None


def is_unmodified_database(path: Path) -> bool:
    """Return whether `wam` wrote `path` and its content is unmodified. Raise InputError for a newer version."""
    if not (version_and_digest := _read_version_and_digest(path)):
        return False
    version, digest = version_and_digest
    if version > DATABASE_VERSION:
        raise InputError(f"{path}: was written by a newer wam; upgrade, or pass --overwrite")
    with translate_sqlite_errors(path), closing(sqlite3.connect(path)) as database:
        return matches_v1_digest(database, digest) if version == 1 else compute_database_digest(database) == digest


def _encode_blob(values: object, dtype: str = "<f8") -> bytes:
    return np.asarray(values, dtype).tobytes()


def _encode_array(values: np.ndarray, dtype: str) -> tuple[int, int, bytes]:
    """Return the rows, cols and data columns of the (n, 2) array `values`."""
    return len(values), 2, _encode_blob(values, dtype)


def _write_cameras(database: sqlite3.Connection, cameras: Sequence[Camera], model_ids: Mapping[str, int]) -> None:
    for camera_id, camera in enumerate(cameras, 1):
        row = (
            camera_id,
            model_ids[camera.model],
            *camera.size,
            _encode_blob(camera.params),
            camera.has_prior_focal_length,
        )
        database.execute("INSERT INTO cameras VALUES (?, ?, ?, ?, ?, ?)", row)


def _write_images(
    database: sqlite3.Connection, assignment: CameraAssignment, observations: Sequence[Observations]
) -> None:
    images = zip(assignment.records, assignment.camera_indices, observations, strict=True)
    for image_id, (record, camera_index, image_observations) in enumerate(images, 1):
        position = record.metadata.gps_position
        database.execute(
            "INSERT INTO images (image_id, name, camera_id, prior_tx, prior_ty, prior_tz) VALUES (?, ?, ?, ?, ?, ?)",
            (image_id, record.name, camera_index + 1, *(position or [None] * 3)),
        )
        if position:
            row = image_id, _encode_blob(position), _WGS84, _encode_blob([np.nan] * 9)
            database.execute("INSERT INTO pose_priors VALUES (?, ?, ?, ?)", row)
        points = transform_points(make_colmap_transform(record.metadata), image_observations.points)
        database.execute("INSERT INTO keypoints VALUES (?, ?, ?, ?)", (image_id, *_encode_array(points, "<f4")))


def _write_two_view_geometry(
    database: sqlite3.Connection, records: Sequence[ImageRecord], geometry: TwoViewGeometry
) -> None:
    pair_id = _PAIR_ID_BASE * (geometry.pair[0] + 1) + geometry.pair[1] + 1
    colmap_from_upright = [make_colmap_transform(records[image_index].metadata) for image_index in geometry.pair]
    essential = None if geometry.essential is None else _encode_blob(geometry.essential)
    config = _PLANAR_OR_PANORAMIC if geometry.homography else _CALIBRATED if essential else _UNCALIBRATED
    matrices = [
        estimate and _encode_blob(estimate.transform(*colmap_from_upright).matrix)
        for estimate in (geometry.fundamental, geometry.homography)
    ]
    database.execute("INSERT INTO matches VALUES (?, ?, ?, ?)", (pair_id, *_encode_array(geometry.matches, "<u4")))
    database.execute(
        "INSERT INTO two_view_geometries (pair_id, rows, cols, data, config, F, H, E) VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        (pair_id, *_encode_array(geometry.matches[geometry.inliers], "<u4"), config, *matrices, essential),
    )


@contextmanager
def _replace_database(path: Path, source_path: Path | None = None) -> Iterator[sqlite3.Connection]:
    """Yield an empty database or a copy of `source_path`, which is then marked, and replaces `path` atomically."""
    path = path.resolve()
    with replace_atomically(path, is_locked=True) as temporary_path:
        if source_path:
            shutil.copyfile(source_path, temporary_path)
        with translate_sqlite_errors(path), closing(sqlite3.connect(temporary_path)) as database:
            database.executescript("PRAGMA journal_mode = OFF; " + ("DELETE FROM wam;" if source_path else _SCHEMA))
            yield database
            database.execute("INSERT INTO wam VALUES (?, ?)", (DATABASE_VERSION, compute_database_digest(database)))
            database.commit()
        # SQLite would apply the previous database's stale journal to the new one.
        for suffix in ("-wal", "-shm", "-journal"):
            path.with_name(path.name + suffix).unlink(missing_ok=True)


def write_database(
    path: Path,
    assignment: CameraAssignment,
    model_ids: Mapping[str, int],
    observations: Sequence[Observations],
    geometries: Iterable[TwoViewGeometry],
) -> None:
    """Write the database atomically. The caller holds the scene's lock.

    `model_ids` is the result of `get_camera_model_ids`; `observations` has one entry per image, in upright pixels.
    """
    with _replace_database(path) as database:
        _write_cameras(database, assignment.cameras, model_ids)
        _write_images(database, assignment, observations)
        for geometry in geometries:
            _write_two_view_geometry(database, assignment.records, geometry)


def copy_database(source_path: Path, path: Path, assignment: CameraAssignment, model_ids: Mapping[str, int]) -> None:
    """Copy a result of `write_database` to `path`, which may be itself, with the cameras of `assignment`."""
    with _replace_database(path, source_path) as database:
        database.execute("DELETE FROM cameras")
        _write_cameras(database, assignment.cameras, model_ids)
        rows = ((camera_index + 1, image_id) for image_id, camera_index in enumerate(assignment.camera_indices, 1))
        database.executemany("UPDATE images SET camera_id = ? WHERE image_id = ?", rows)
