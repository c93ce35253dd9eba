"""The match store: matched pairs and other intermediate results, keyed by image content and settings."""

import sqlite3
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
from cachetools import LRUCache, cached

from wamcli.errors import InputError
from wamcli.io.image_records import ImageRecord
from wamcli.matching.correspondences import Correspondences
from wamcli.matching.results import Geometry
from wamcli.sfm.pair_matches import PairMatches

STORE_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"WAMS")
_PAIR_CACHE_BYTES = 150 << 20
_CONTROL_POINT_DTYPE = np.dtype(
    [("points0", "<f4", 2), ("points1", "<f4", 2), ("confidence", "<f2"), ("local_affines", "<f2", (2, 2))]
)
# `first` and `second` are image digests in ascending order. `anchors` holds the control points, and `notes` the blobs.
_SCHEMA = f"""
BEGIN;
CREATE TABLE pairs (settings TEXT, first TEXT, second TEXT, count INTEGER, kind TEXT, matrix BLOB, anchors BLOB,
                    PRIMARY KEY (settings, first, second));
CREATE TABLE notes (settings TEXT, name TEXT, data BLOB, PRIMARY KEY (settings, name));
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {STORE_VERSION};
COMMIT;
"""
_MESSAGES_BY_ERROR_NAME = {
    "SQLITE_BUSY": "another wam run is using it; wait for that run to finish",
    "SQLITE_FULL": "the disk is full; free some space and run again",
    "SQLITE_NOTADB": "is not an SQLite file; move it away",
    "SQLITE_CORRUPT": "is corrupt; move it away and run again",
}


@contextmanager
def translate_sqlite_errors(path: Path) -> Iterator[None]:
    """Convert SQLite's errors to an InputError that names `path`."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        default_message = f"{error}; check the free disk space and the permissions"
        message = _MESSAGES_BY_ERROR_NAME.get(getattr(error, "sqlite_errorname", ""), default_message)
        raise InputError(f"{path}: {message}") from error


class MatchStore:
    """A thread-safe view of the rows that were computed with `settings`.

    While open, it holds the file's lock, which the operating system releases however the process ends.
    """

    def __init__(self, path: Path, settings: str) -> None:
        self.path, self.settings, self._lock = path, settings, Lock()
        self.written_pair_count = 0  # since the store was opened
        cache = LRUCache[Hashable, PairMatches](_PAIR_CACHE_BYTES, getsizeof=lambda matches: matches.nbytes)
        self._get_decoded_pair = cached(cache, lock=Lock())(self._decode_pair)
        with translate_sqlite_errors(path):
            self._database = sqlite3.connect(path, timeout=1, isolation_level=None, check_same_thread=False)
            try:
                self._initialize_database()
            except BaseException:
                self.close()
                raise

    def _initialize_database(self) -> None:
        self._database.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT;")
        if not self._execute("SELECT 1 FROM sqlite_master"):
            self._database.executescript(_SCHEMA)
        if self._execute("PRAGMA application_id") != [(_APPLICATION_ID,)]:
            raise InputError(f"{self.path}: is not a match store; move it away")
        if self._execute("PRAGMA user_version")[0][0] > STORE_VERSION:
            raise InputError(f"{self.path}: was written by a newer wam; upgrade to use it")
        self._database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")

    def clear_cache(self) -> None:
        """Release the decoded pairs that `read_pair` keeps in memory."""
        self._get_decoded_pair.cache_clear()

    def close(self) -> None:
        self.clear_cache()
        self._database.close()

    def _execute(self, statement: str, *values: object) -> list[Any]:
        with self._lock, translate_sqlite_errors(self.path):
            return self._database.execute(statement, values).fetchall()

    def _select_pair(self, columns: str, *digests: str) -> list[Any]:
        condition = "settings = ? AND first = ? AND second = ?"
        return self._execute(f"SELECT {columns} FROM pairs WHERE {condition}", self.settings, *sorted(digests))

    def _decode_pair(self, first_digest: str, second_digest: str) -> PairMatches:
        [(kind, matrix, blob)] = self._select_pair("kind, matrix, anchors", first_digest, second_digest)
        rows = np.frombuffer(blob, _CONTROL_POINT_DTYPE)
        matches = PairMatches(
            Correspondences(*(rows[name].astype(float) for name in _CONTROL_POINT_DTYPE.names or ())),
            kind and Geometry(kind, np.frombuffer(matrix, "<f8").reshape(3, 3)),
        )
        return matches if first_digest <= second_digest else matches.swap()

    def list_settings(self) -> list[str]:
        """Return all settings for which the file has pairs."""
        return [settings for (settings,) in self._execute("SELECT DISTINCT settings FROM pairs")]

    def read_match_count(self, first: ImageRecord, second: ImageRecord) -> int | None:
        """Return the number of the pair's control points, or None if the pair is not stored."""
        rows = self._select_pair("count", first.digest, second.digest)
        return rows[0][0] if rows else None

    def has_pair(self, first: ImageRecord, second: ImageRecord) -> bool:
        return self.read_match_count(first, second) is not None

    def read_pair(self, first: ImageRecord, second: ImageRecord) -> PairMatches:
        """Return the matches of a stored pair, from `first` to `second`."""
        return self._get_decoded_pair(first.digest, second.digest)

    def write_pair(self, first: ImageRecord, second: ImageRecord, matches: PairMatches) -> None:
        if first.digest > second.digest:
            first, second, matches = second, first, matches.swap()
        points, geometry = matches.control_points, matches.geometry
        rows = np.empty(len(points), _CONTROL_POINT_DTYPE)
        rows["points0"], rows["points1"] = points.points0, points.points1
        rows["confidence"], rows["local_affines"] = points.confidence, points.local_affines
        kind, matrix = (geometry.kind, geometry.matrix.astype("<f8").tobytes()) if geometry else (None, None)
        values = self.settings, first.digest, second.digest, len(points), kind, matrix, rows.tobytes()
        self._execute("INSERT OR REPLACE INTO pairs VALUES (?, ?, ?, ?, ?, ?, ?)", *values)
        self.written_pair_count += 1

    def read_blob(self, name: str) -> bytes | None:
        rows = self._execute("SELECT data FROM notes WHERE settings = ? AND name = ?", self.settings, name)
        return rows[0][0] if rows else None

    def write_blob(self, name: str, data: bytes) -> None:
        self._execute("INSERT OR REPLACE INTO notes VALUES (?, ?, ?)", self.settings, name, data)

    def read_or_compute_blob(self, name: str, compute: Callable[[], bytes]) -> bytes:
        if (data := self.read_blob(name)) is None:
            self.write_blob(name, data := compute())
        return data

    def delete_blobs(self, prefix: str, except_prefix: str) -> None:
        condition = "settings = ? AND name GLOB ? AND NOT name GLOB ?"
        self._execute(f"DELETE FROM notes WHERE {condition}", self.settings, f"{prefix}*", f"{except_prefix}*")
