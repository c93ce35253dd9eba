"""Atomic writes, content digests, and the signature that identifies an unmodified output file."""

import hashlib
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# A signature ends the file and holds the digest of all bytes before it. It is a comment in SVG and the archive
# comment in .npz; PNG, JPEG, WebP and PDF readers ignore it.
_SIGNATURE = b"\n<!-- wam 1 %s -->\n"
_SIGNATURE_PATTERN = re.compile(_SIGNATURE % b"([0-9a-f]{32})")
SIGNATURE_SIZE = len(_SIGNATURE % bytes(32))


@contextmanager
def replace_atomically(path: Path, is_locked: bool = False) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds. Follows symlinks.

    The temporary name is random and has the suffix of `path`. If the caller holds a lock on `path` (`is_locked`), the
    name is fixed instead, so that the file left by a killed process is deleted by the next one.
    """
    target_path = path.resolve()
    temporary_name = f".{target_path.name}.wam-new" if is_locked else f".wam-{secrets.token_hex(8)}{path.suffix}"
    temporary_path = target_path.with_name(temporary_name)
    if is_locked:
        temporary_path.unlink(missing_ok=True)
    try:
        yield temporary_path
        temporary_path.replace(target_path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary_path)):
            error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def compute_digest(content: bytes) -> str:
    """Return the first 32 hexadecimal digits of the SHA-256 of `content`."""
    return hashlib.sha256(content).hexdigest()[:32]


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def append_signature(content: bytes) -> bytes:
    return content + _SIGNATURE % compute_digest(content).encode()


def read_signature(path: Path) -> str | None:
    """Return the digest in the signature of `path`, or None if the file is unsigned."""
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - SIGNATURE_SIZE))
        match = _SIGNATURE_PATTERN.fullmatch(file.read())
    return match[1].decode() if match else None


def has_valid_signature(path: Path) -> bool:
    """Return whether `wam` wrote `path` and its content is unmodified."""
    digest = read_signature(path)
    return digest is not None and digest == compute_digest(path.read_bytes()[:-SIGNATURE_SIZE])
