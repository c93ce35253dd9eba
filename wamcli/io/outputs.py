"""Overwrite protection: only unmodified outputs of `wam` are replaced, and never an input."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wamcli.errors import InputError
from wamcli.io.files import compute_digest, compute_file_digest, has_valid_signature, write_atomically

MANIFEST_NAME = ".wam-output.json"
MANIFEST_VERSION = 1
WORK_DIRECTORY_NAME = "wam-files"
OVERWRITE_HINT = "choose another output path, or pass --overwrite"
_FILE_MANAGER_PATTERNS = (".DS_Store", "._*", "Thumbs.db", "desktop.ini")


def is_file_manager_metadata(path: Path) -> bool:
    return any(map(path.match, _FILE_MANAGER_PATTERNS))


def check_not_input(output_path: Path, input_paths: Iterable[Path | None]) -> None:
    """Raise InputError if `output_path` is one of `input_paths` or a directory that contains one."""
    if not output_path.exists():
        return
    output_stat = output_path.stat()
    for input_path in (path for path in input_paths if path and path.exists()):
        if input_path.samefile(output_path):
            raise InputError(f"{output_path}: is one of the inputs; choose another output path")
        # Both the link and its target count: replacing the directory would delete either.
        ancestors = {*input_path.resolve().parents, *Path(os.path.abspath(input_path)).parents}
        if output_path.is_dir() and any(os.path.samestat(parent.stat(), output_stat) for parent in ancestors):
            raise InputError(f"{output_path}: contains the input {input_path}; choose another output path")


def check_parent_directory(path: Path) -> None:
    """Raise InputError unless the parent of `path` is an existing, writable directory."""
    if not path.parent.is_dir():
        raise InputError(f"{path}: parent directory {path.parent} does not exist")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"{path}: parent directory {path.parent} is not writable")


def check_output_file(
    path: Path,
    input_paths: Iterable[Path | None] = (),
    overwrite: bool = False,
    is_unmodified_output: Callable[[Path], bool] = has_valid_signature,
) -> None:
    """Raise InputError unless `path` may be replaced. `overwrite` never permits an input or a special file."""
    if not path.exists():
        return
    if not path.is_file():
        raise InputError(f"{path}: is a {'directory' if path.is_dir() else 'special file'}; expected a regular file")
    check_not_input(path, input_paths)
    if not overwrite and path.stat().st_size and not is_unmodified_output(path):
        raise InputError(f"{path}: exists, and is not an unmodified output of wam; {OVERWRITE_HINT}")


def compute_file_digests(directory: Path) -> dict[str, str]:
    """Map the relative path of each file in `directory` to its digest, and that of each symlink to its target."""
    return {
        path.relative_to(directory).as_posix(): os.readlink(path) if path.is_symlink() else compute_file_digest(path)
        for path in sorted(directory.rglob("*"))
        if (path.is_symlink() or path.is_file()) and path.name != MANIFEST_NAME and not is_file_manager_metadata(path)
    }


def write_manifest(directory: Path, **metadata: str | None) -> None:
    """Record `metadata` and the digest of each file in `directory`, so that modifications can be detected."""
    manifest = {"version": MANIFEST_VERSION, "files": compute_file_digests(directory), **metadata}
    write_atomically(directory / MANIFEST_NAME, json.dumps(manifest).encode())


def read_manifest(directory: Path) -> dict[str, Any]:
    """Return the manifest of `directory`, or an empty dict if it has no valid one."""
    try:
        manifest = json.loads((directory / MANIFEST_NAME).read_bytes())
        return manifest if isinstance(manifest["files"], dict) else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _find_modified_paths(directory: Path) -> list[Path]:
    modified_entries = compute_file_digests(directory).items() - read_manifest(directory).get("files", {}).items()
    return [directory / name for name, _ in sorted(modified_entries)]


def check_output_directory(directory: Path, input_paths: Iterable[Path | None] = (), overwrite: bool = False) -> None:
    """Raise InputError unless `directory` may be replaced as a whole."""
    if not directory.exists():
        return
    if not directory.is_dir():
        raise InputError(f"{directory}: is a file; expected a directory, so move it or choose another output path")
    check_not_input(directory, input_paths)
    if overwrite or not (modified_paths := _find_modified_paths(directory)):
        return
    if not read_manifest(directory):
        raise InputError(f"{directory}: was not written by wam; {OVERWRITE_HINT}")
    raise InputError(f"{modified_paths[0]}: was changed or added after wam wrote this directory; {OVERWRITE_HINT}")


@contextmanager
def replace_directory(directory: Path, **metadata: str | None) -> Iterator[Path]:
    """Yield an empty directory, which replaces `directory` if the block succeeds. The caller holds the scene's lock.

    `metadata` is stored in the manifest; its key `source` identifies what the directory was computed from.
    """
    directory = directory.resolve()
    temporary_directory, backup_directory = (
        directory.with_name(f".{directory.name}.wam-{role}") for role in ("new", "old")
    )
    shutil.rmtree(temporary_directory, ignore_errors=True)
    temporary_directory.mkdir(parents=True)
    try:
        yield temporary_directory
        write_manifest(temporary_directory, **metadata)
        shutil.rmtree(backup_directory, ignore_errors=True)
        if directory.exists():
            directory.rename(backup_directory)
        temporary_directory.rename(directory)
        shutil.rmtree(backup_directory, ignore_errors=True)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def move_to_stale_directory(output_directory: Path, names: Iterable[str]) -> Path:
    """Move `names`, relative to `output_directory`, into a new `wam-files/stale/N`, and return that directory."""
    stale_root, index = output_directory / WORK_DIRECTORY_NAME / "stale", 1
    while (stale_root / str(index)).exists():
        index += 1
    for name in names:
        destination = stale_root / str(index) / name
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(output_directory / name, destination)
    return stale_root / str(index)


def retire_stale_directory(output_directory: Path, name: str, input_paths: Iterable[Path | None]) -> str:
    """Move the stale directory `name`, unless it contains an input or a modified file. Return a warning message."""
    directory = output_directory / name
    try:
        check_output_directory(directory, input_paths)
    except InputError:
        return f"{directory}: is from an earlier run and does not match this one; not moved"
    destination = move_to_stale_directory(output_directory, [name]) / name
    return f"{directory}: is from an earlier run and does not match this one; moved to {destination}"


@dataclass(frozen=True)
class ManagedFiles:
    """Text outputs in a `directory` that may hold other files. Their digests are listed in `work_directory`."""

    directory: Path
    work_directory: Path

    @property
    def _digest_list_path(self) -> Path:
        return self.work_directory / "written.txt"

    def is_unmodified(self, path: Path) -> bool:
        if not (path.is_file() and self._digest_list_path.is_file()):
            return False
        return compute_file_digest(path) in self._digest_list_path.read_text().split()

    def write(self, texts_by_name: Mapping[str, str]) -> None:
        for name, text in texts_by_name.items():
            # The digest is recorded first, so that an interruption never leaves an output that counts as modified.
            with self._digest_list_path.open("a") as digest_list:
                digest_list.write(compute_digest(text.encode()) + "\n")
            write_atomically(self.directory / name, text.encode())
