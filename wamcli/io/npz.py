"""Reading and writing NumPy `.npz` archives."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np

from wamcli.errors import is_out_of_memory
from wamcli.io.files import SIGNATURE_SIZE, append_signature, write_atomically


def write_signed_npz(path: Path, arrays: Mapping[str, Any], compress: bool = False) -> None:
    """Write `arrays` atomically, with the file's signature as the archive comment."""
    buffer = io.BytesIO()
    (np.savez_compressed if compress else np.savez)(buffer, **arrays)
    with ZipFile(buffer, "a") as archive:
        archive.comment = bytes(SIGNATURE_SIZE)
    write_atomically(path, append_signature(buffer.getvalue()[:-SIGNATURE_SIZE]))


def read_npz(path: Path, *names: str) -> dict[str, np.ndarray] | None:
    """Return the arrays in `names`, or None if the file is missing, corrupt or lacks one of them."""
    try:
        with path.open("rb") as file, np.load(file) as archive:
            return {name: archive[name] for name in names}
    except Exception as error:  # zipfile, zlib and NumPy's header parser raise different exception types.
        if is_out_of_memory(error) or isinstance(error, PermissionError):
            raise
        return None
