"""Finding image files, and reporting the image and video files that are skipped."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from wamcli.errors import ImageDecodeError, InputError
from wamcli.io.decoding import RAW_SUFFIXES, ImageFile, open_image
from wamcli.io.files import has_valid_signature, read_signature

IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".mpo", ".jp2", ".j2k", ".j2c", ".jpf", ".jpx"),
    *(".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".heic", ".heif", ".hif"),
    *(".pbm", ".pgm", ".ppm", ".pnm"),
}
_UNSUPPORTED_SUFFIXES = RAW_SUFFIXES | {".dpx", ".exr", ".hdr", ".jxl", ".jxr", ".pfm", ".psd", ".raw", ".tga"}
_VIDEO_SUFFIXES = {".avi", ".insv", ".m4v", ".mkv", ".mov", ".mp4", ".mts", ".webm"}


def find_files(directory: Path, should_enter: Callable[[Path], bool] = lambda _: True) -> list[Path]:
    """List the non-hidden files under `directory`, in the subdirectories that `should_enter` accepts.

    Symlinks are followed, except those that form a cycle.
    """
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory")

    def walk_directory(parent: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
        for path in sorted(parent.iterdir()):
            if path.name.startswith("."):
                continue
            if not path.is_dir():
                yield path
            elif path.resolve() not in ancestors and should_enter(path):
                yield from walk_directory(path, ancestors | {path.resolve()})

    return list(walk_directory(directory, frozenset([directory.resolve()])))


def _has_software_tag(path: Path) -> bool:
    """Unsigned figures carry the PNG text chunk Software=wam, which image editors replace or drop."""
    if path.suffix.lower() == ".png":
        with suppress(ImageDecodeError), open_image(ImageFile(path)) as image:
            return image.info.get("Software") == "wam"
    return False


def is_unmodified_figure(path: Path) -> bool:
    """Return whether `path` is a figure that `wam` wrote and that has not been edited since."""
    return has_valid_signature(path) or _has_software_tag(path)


def is_input_image(path: Path) -> bool:
    """Return whether `path` has an image suffix and is not a figure that `wam` wrote."""
    if path.suffix.lower() not in IMAGE_SUFFIXES:
        return False
    with suppress(OSError):  # An unreadable file is reported when it is decoded.
        return not (path.is_file() and (read_signature(path) or _has_software_tag(path)))
    return True


def find_images(directory: Path) -> list[Path]:
    """List the input images under `directory`, recursively."""
    return [path for path in find_files(directory) if path.is_file() and is_input_image(path)]


def describe_unread_files(paths: Iterable[Path]) -> list[str]:
    """Return a message for each image or video in `paths` that is skipped because of its suffix."""
    messages = []
    for path in paths:
        suffix = path.suffix.lower()
        if suffix in _UNSUPPORTED_SUFFIXES:
            messages.append(f"{path}: this format is not supported; convert it to JPEG or TIFF")
        elif suffix in _VIDEO_SUFFIXES:
            messages.append(f"{path}: is a video; save its frames as images")
        elif suffix not in IMAGE_SUFFIXES and path.is_file():
            with suppress(ImageDecodeError), open_image(ImageFile(path)) as image:
                messages.append(f"{path}: is a {image.format} image without an image suffix; rename it to use it")
    return messages
