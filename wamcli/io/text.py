"""Parsing the lines, image names and numbers of list files."""

import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from wamcli.errors import InputError


def normalize_name(name: str) -> str:
    """Return an image name with forward slashes, no `./` and Unicode NFC normalization."""
    return unicodedata.normalize("NFC", posixpath.normpath(name.replace("\\", "/")))


class NameIndex:
    """Resolves an image name to the entry of `names` that is equal to it after `normalize_name`."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = set(names)
        self._names_by_key = {normalize_name(name): name for name in sorted(self._names)}

    def resolve(self, name: str) -> str | None:
        return name if name in self._names else self._names_by_key.get(normalize_name(name))


def find_listed_file(name: str, directories: Sequence[Path]) -> Path:
    """Return the first file that `name` denotes in `directories`, or a nonexistent path if there is none."""
    variants = name, normalize_name(name), unicodedata.normalize("NFD", normalize_name(name))
    paths = [directory / variant for directory in directories for variant in variants]
    return next(filter(Path.is_file, paths), paths[0])


def replace_surrogates(text: str) -> str:
    """Return `text` with `?` for each byte of a file name that was not valid UTF-8."""
    return text.encode(errors="replace").decode()


def _is_comment(line: str, is_name: Callable[[str], object], location: str) -> bool:
    if not line.startswith("#"):
        return False
    names = [prefix for token in re.finditer(r"\S+", line) if is_name(prefix := line[: token.end()])]
    if names and is_name(names[0][1:]):
        raise InputError(
            f"{location}: both {names[0]} and {names[0][1:]} exist; write ./{names[0]} for the image,"
            " or a space after # for a comment"
        )
    return not names


def read_data_lines(path: Path, is_name: Callable[[str], object] = lambda _: False) -> Iterator[tuple[str, str]]:
    """Yield (location, line), with location "path:line_number", for each line that is neither blank nor a comment.

    A line that starts with `#` is data if it starts with a name for which `is_name` is true.
    """
    try:
        with path.open(encoding="utf-8-sig") as file:
            for line_number, line in enumerate(map(str.strip, file), 1):
                if "\0" in line:
                    raise UnicodeError
                if line and not _is_comment(line, is_name, f"{path}:{line_number}"):
                    yield f"{path}:{line_number}", line
    except UnicodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from error


def split_name_pair(text: str, is_known: Callable[[str], object], location: str, description: str) -> tuple[str, str]:
    """Split `text` into two names that satisfy `is_known`; a name may contain spaces.

    Raise InputError unless exactly one such split exists. `description` is a plural noun phrase for that message.
    """
    splits = [(text[: separator.start()], text[separator.end() :]) for separator in re.finditer(r"\s+", text)]
    valid_splits = [split for split in splits if all(map(is_known, split))]
    if len(valid_splits) > 1:
        raise InputError(f"{location}: {text!r} can be split into two names in more than one way")
    if not valid_splits:
        raise InputError(f"{location}: {text!r} does not name two {description}")
    return valid_splits[0]


def parse_numbers(fields: Sequence[str], location: str) -> np.ndarray:
    """Return `fields` as finite floats, or raise an InputError that is prefixed with `location`."""
    try:
        values = np.array([float(field) for field in fields])
    except ValueError as error:
        raise InputError(f"{location}: {error}") from error
    if not np.isfinite(values).all():
        raise InputError(f"{location}: contains a number that is not finite")
    return values


def read_matrix(path: Path, dimension: int) -> np.ndarray:
    """Read a (dimension, dimension) matrix of whitespace-separated numbers in row-major order."""
    values = [value for location, line in read_data_lines(path) for value in parse_numbers(line.split(), location)]
    if len(values) != dimension * dimension:
        raise InputError(f"{path}: expected a {dimension}x{dimension} matrix, found {len(values)} numbers")
    return np.reshape(values, (dimension, dimension))
