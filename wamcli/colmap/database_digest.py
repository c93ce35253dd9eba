"""Detecting edits to a database that `wam` wrote. The schema migrations of COLMAP 3.8 to 4.3 are not edits.

The digests are stored in databases, so the bytes that are hashed are part of the file format.
"""

import hashlib
import sqlite3
from collections.abc import Iterator
from typing import Any

import numpy as np

Row = dict[str, Any]
_EXIF_SOURCE, _DEFAULT_SOURCE = 3, 2  # COLMAP 4.3 migrates cameras.prior_focal_length to these values of `source`.
_POSITION_COLUMNS = ("prior_tx", "prior_ty", "prior_tz")
_ARRAY_COLUMNS = ("rows", "cols", "data")
# The columns that a version 1 digest covers.
_V1_DIGEST_COLUMNS = {
    "cameras": ("camera_id", "model", "width", "height", "params", "prior_focal_length"),
    "images": ("image_id", "name", "camera_id"),
    "keypoints": ("image_id", *_ARRAY_COLUMNS),
    "descriptors": ("image_id",),
    "matches": ("pair_id", *_ARRAY_COLUMNS),
    "two_view_geometries": ("pair_id", "data"),
}
_V1_UNHASHED_COLUMNS = {"two_view_geometries": ("rows", "cols", "config", "F", "H")}
_COLMAP_TABLES = {*_V1_DIGEST_COLUMNS, "pose_priors", "rigs", "rig_sensors", "frames", "frame_data"}


def _select_rows(database: sqlite3.Connection, table: str) -> Iterator[Row]:
    """Yield each row without its NULL columns, so that an added, empty column changes nothing."""
    cursor = database.execute(f"SELECT * FROM {table} ORDER BY 1")
    columns = [description[0] for description in cursor.description]
    for values in cursor:
        yield {column: value for column, value in zip(columns, values, strict=True) if value is not None}


def _is_unset(blob: object) -> bool:
    return isinstance(blob, bytes) and not len(blob) % 8 and bool(np.isnan(np.frombuffer(blob, "<f8")).all())


def _encode_position(image_row: Row) -> bytes:
    return np.array([image_row.get(column) for column in _POSITION_COLUMNS], "<f8").tobytes()


def _read_canonical_rows(database: sqlite3.Connection, table: str) -> Iterator[Row]:
    """Yield the rows of `table` in a form that is the same before and after COLMAP's migrations."""
    priors = _read_canonical_rows(database, "pose_priors") if table == "images" else ()
    positions = {prior.get("image_id"): prior.get("position") for prior in priors}
    for row in _select_rows(database, table):
        if table == "cameras" and row.get("source") in (_EXIF_SOURCE, _DEFAULT_SOURCE):
            row["prior_focal_length"] = int(row.pop("source") == _EXIF_SOURCE)
        elif table == "images" and positions.get(row.get("image_id")) == _encode_position(row):
            row = {column: value for column, value in row.items() if column not in _POSITION_COLUMNS}
        elif table == "pose_priors":
            if row.get("corr_sensor_type") == 0:  # SensorType.CAMERA
                row["image_id"] = row.pop("corr_data_id")
                del row["pose_prior_id"], row["corr_sensor_id"], row["corr_sensor_type"]
            row = {column: value for column, value in row.items() if not _is_unset(value)}
        yield row


def _list_schema_objects(database: sqlite3.Connection) -> set[str]:
    """Return the names of the tables, views and triggers, except SQLite's internal tables and `wam`."""
    rows = database.execute("SELECT name FROM sqlite_master WHERE type != 'index' AND name NOT GLOB 'sqlite_*'")
    return {name for (name,) in rows} - {"wam"}


def _encode_value(value: object) -> bytes:
    return value if isinstance(value, bytes) else repr(value).encode()


def compute_database_digest(database: sqlite3.Connection) -> str:
    """Hash every value of COLMAP's tables, and the name of any other table, view or trigger."""
    names = _list_schema_objects(database)
    digest = hashlib.sha256(repr(sorted(names - _COLMAP_TABLES)).encode())
    for table in sorted(names & _COLMAP_TABLES):
        for row in _read_canonical_rows(database, table):
            for column, value in sorted(row.items()):
                digest.update(f"{table}.{column}=".encode() + _encode_value(value))
    return digest.hexdigest()


def matches_v1_digest(database: sqlite3.Connection, expected_digest: str) -> bool:
    """Verify a version 1 digest. It omits some columns, so those must be NULL unless version 1 wrote them."""
    names, digest = _list_schema_objects(database), hashlib.sha256()
    if not _V1_DIGEST_COLUMNS.keys() <= names <= _COLMAP_TABLES:
        return False
    for table, columns in _V1_DIGEST_COLUMNS.items():
        for row in _read_canonical_rows(database, table):
            if not row.keys() <= {*columns, *_V1_UNHASHED_COLUMNS.get(table, ())}:
                return False
            digest.update(b"".join(_encode_value(row.get(column)) for column in columns))
    # Version 1 wrote each GPS position twice: in `images`, and as a WGS84 prior without a covariance.
    expected_priors = [
        {"image_id": row["image_id"], "position": _encode_position(row), "coordinate_system": 0}
        for row in _select_rows(database, "images")
        if "prior_tx" in row
    ]
    return digest.hexdigest() == expected_digest and all(
        list(_read_canonical_rows(database, table)) == (expected_priors if table == "pose_priors" else [])
        for table in names - _V1_DIGEST_COLUMNS.keys()
    )
