"""Records of a scene's images: path, metadata, mask and content digest."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from wamcli.errors import ImageDecodeError, InputError
from wamcli.io.decoding import ImageFile
from wamcli.io.files import compute_digest
from wamcli.io.images import DecodedImage, apply_orientation, check_image, read_image, read_mask
from wamcli.io.metadata import ImageMetadata, describe_unread_pages, read_metadata
from wamcli.io.scene_listing import describe_top_level_images, find_image_directory, list_scene
from wamcli.io.text import replace_surrogates

MAX_IMAGE_COUNT = 20_000
_DIGEST_LENGTH = len(compute_digest(b""))
_WIDE_ANGLE_MARK = "+wide"


def _read_unchanged_file(path: Path, expected_digest: str) -> ImageFile:
    """Read `path` and verify its content, as results are cached under `expected_digest`."""
    content = path.read_bytes()
    if compute_digest(content) != expected_digest:
        raise InputError(f"{path}: changed during this run; run again, which reuses the finished pairs")
    return ImageFile(path, content)


@contextmanager
def _treat_decode_error_as_fatal() -> Iterator[None]:
    """Convert ImageDecodeError to InputError: a corrupt mask aborts the run, whereas a corrupt image is skipped."""
    try:
        yield
    except ImageDecodeError as error:
        raise InputError(str(error)) from error


@dataclass(frozen=True)
class ImageRecord:
    """An image of a scene. Its read methods raise InputError if a file no longer matches `digest`."""

    name: str  # the POSIX path relative to the image directory
    path: Path
    metadata: ImageMetadata
    mask_path: Path | None
    digest: str  # the digest of the image file, then that of the mask file, if any, then _WIDE_ANGLE_MARK if it applies

    @property
    def is_wide_angle(self) -> bool:
        """Whether the camera is a fisheye or spherical one, whose pairs have no fundamental matrix."""
        return self.digest.endswith(_WIDE_ANGLE_MARK)

    def to_wide_angle(self) -> Self:
        """The mark is part of `digest`, because it changes the stored matches."""
        return self if self.is_wide_angle else replace(self, digest=self.digest + _WIDE_ANGLE_MARK)

    def with_mask(self, mask_path: Path) -> Self:
        digest = self.digest[:_DIGEST_LENGTH] + compute_digest(mask_path.read_bytes())
        return replace(self, mask_path=mask_path, digest=digest + _WIDE_ANGLE_MARK * self.is_wide_angle)

    @property
    def _mask_digest(self) -> str:
        return self.digest[_DIGEST_LENGTH : 2 * _DIGEST_LENGTH]

    @property
    def paths(self) -> list[Path]:
        return [self.path, *([self.mask_path] if self.mask_path else [])]

    def read_file(self) -> ImageFile:
        return _read_unchanged_file(self.path, self.digest[:_DIGEST_LENGTH])

    def read_contents(self) -> list[bytes]:
        """Return the bytes of the image, and of its mask if it has one."""
        digests = self.digest[:_DIGEST_LENGTH], self._mask_digest
        return [file.read_bytes() for file in map(_read_unchanged_file, self.paths, digests)]

    def read_image(self, long_side: int | None = None) -> DecodedImage:
        return read_image(self.read_file(), long_side)

    def read_mask(self) -> np.ndarray | None:
        """Return the upright (height, width) bool mask, or None if the image has none.

        As in COLMAP, the mask file is in pre-EXIF coordinates, unless it has an orientation tag or only the upright
        size matches.
        """
        if self.mask_path is None:
            return None
        file, metadata = _read_unchanged_file(self.mask_path, self._mask_digest), self.metadata
        with _treat_decode_error_as_fatal():
            mask_metadata = read_metadata(file)
            if mask_metadata.size != metadata.stored_size or mask_metadata.orientation != 1:
                return read_mask(file, metadata.size)
            stored_mask = Image.fromarray(read_mask(file, metadata.stored_size))
        return np.array(apply_orientation(stored_mask, metadata.orientation))


@dataclass(frozen=True)
class SceneImages:
    directory: Path
    records: list[ImageRecord]  # sorted by name
    skipped: list[str]  # one message per skipped file, with the reason


def read_image_record(name: str, path: Path, mask_path: Path | None = None) -> ImageRecord:
    """Raise ImageDecodeError if the image is unreadable, and InputError if its mask is unreadable or mis-sized."""
    check_image(path)  # An oversized file is rejected before it is read.
    content = path.read_bytes()
    metadata = read_metadata(ImageFile(path, content))
    mask_digest = compute_digest(mask_path.read_bytes()) if mask_path else ""
    record = ImageRecord(name, path, metadata, mask_path, compute_digest(content) + mask_digest)
    with _treat_decode_error_as_fatal():
        if mask_path and read_metadata(mask_path).size not in (metadata.size, metadata.stored_size):
            record.read_mask()  # Raises the error that names both sizes.
    return record


def find_scene_images(scene_directory: Path, mask_directory: Path | None = None) -> SceneImages:
    """Read the image records of `scene_directory`/images, or else `scene_directory`, except masks and outputs."""
    image_directory = find_image_directory(scene_directory)
    listing = list_scene(scene_directory, image_directory, mask_directory)
    if len(listing.images) > MAX_IMAGE_COUNT:
        raise InputError(f"{image_directory}: exceeds the limit of {MAX_IMAGE_COUNT:,} images; split the scene")
    records, skipped = [], []
    for name, path in sorted(listing.images.items()):
        if name != replace_surrogates(name):
            skipped.append(f"{str(path)!a}: the name is not UTF-8; rename the file")
            continue
        try:
            records.append(read_image_record(name, path, listing.masks.get(name)))
            skipped += describe_unread_pages(path, records[-1].metadata)
        except ImageDecodeError as error:
            skipped.append(str(error))
    return SceneImages(image_directory, records, skipped + listing.skipped + describe_top_level_images(scene_directory))
