"""TIFF files through tifffile, which also decodes the high-bit-depth and multi-band images that Pillow cannot."""

from typing import BinaryIO

import numpy as np
from PIL import Image

from wamcli.io.raster import Raster

TIFF_MAGIC_NUMBERS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB = 0, 1, 2  # PhotometricInterpretation
_ALPHA_SAMPLES = (1, 2)  # ExtraSamples


class TiffImage:
    """The first page of a TIFF file, with the attributes of a Pillow image that describe its header."""

    format = "TIFF"

    def __init__(self, stream: BinaryIO) -> None:
        import tifffile  # Imported lazily: the import is slow, and few images need it.

        self._stream, self._pages = stream, tifffile.TiffFile(stream).pages
        self._page = self._pages.first
        self.size: tuple[int, int] = self._page.imagewidth, self._page.imagelength
        self.info: dict[str, str] = {}
        self.sample_count: int = self._page.size

    @property
    def n_frames(self) -> int:
        """The number of pages, without overviews and transparency masks."""
        pages = (page.aspage() for page in self._pages[1:])
        return 1 + sum(not (page.is_reduced or page.is_mask) for page in pages)

    @property
    def description(self) -> str:
        page = self._page
        photometric = getattr(page.photometric, "name", page.photometric)
        return f"{photometric}, {page.samplesperpixel} x {page.dtype or page.bitspersample}"

    def getexif(self) -> Image.Exif:
        exif = Image.Exif()
        self._stream.seek(0)
        exif.bigtiff = b"+" in self._stream.read(4)
        exif.endian = self._page.parent.byteorder
        exif.load_from_fp(self._stream, self._page.offset)
        return exif

    def read_raster(self) -> Raster | None:
        """Decode a high-bit-depth or multi-band page. Return None for any other page, which Pillow decodes."""
        page = self._page
        if page.photometric not in (_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB):
            return None
        if page.dtype is None or page.dtype.kind not in "uif":
            return None
        color_count = 3 if page.photometric == _RGB else 1
        has_alpha = bool(page.extrasamples) and page.extrasamples[-1] in _ALPHA_SAMPLES
        band_count = page.samplesperpixel - has_alpha
        if page.dtype == np.uint8 and band_count == color_count:
            return None
        # The axes are (planar samples, depth, height, width, interleaved samples).
        samples = np.moveaxis(page.asarray(squeeze=False)[:, 0], 0, -1).reshape(*self.size[::-1], -1)
        is_opaque = samples[..., -1] > 0 if has_alpha else np.ones(samples.shape[:2], bool)
        bands = samples[..., : 3 if band_count >= 3 else 1]
        if page.photometric == _MIN_IS_WHITE:
            bands = -bands if page.dtype.kind == "f" else ~bands
        return Raster(bands, is_opaque, is_multiband=page.photometric != _RGB)
