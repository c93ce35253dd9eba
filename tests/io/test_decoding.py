"""High-bit-depth, multi-band, multi-page and incomplete image files."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from pillow_heif import register_heif_opener

from tests.helpers import make_texture
from wamcli import InputError
from wamcli.io.images import read_image, read_mask
from wamcli.io.metadata import read_metadata

RGB = make_texture(0, 96, 64)
GRAY = RGB[..., 1]


def assert_decodes_to(path, expected):
    """Assert that `path` decodes to `expected`, up to a linear stretch that uses most of the 8-bit range."""
    pixels = read_image(path).pixels
    expected = np.broadcast_to(np.atleast_3d(expected), pixels.shape)
    for band in range(3):
        assert np.corrcoef(pixels[..., band].ravel(), expected[..., band].ravel())[0, 1] > 0.99
    assert pixels.std() > 40


@pytest.mark.parametrize(
    ("dtype", "gain", "offset"),
    [
        ("u2", 4, 28315),
        ("u2", 16, 0),
        ("i2", 3, -900),
        ("u4", 1000, 3e9),
        ("f4", 0.1, -40),
        ("f8", 1e-6, 5e3),
        ("f2", 1, 0),
    ],
)
def test_read_image_stretches_high_bit_depth_gray(tmp_path, dtype, gain, offset):
    tifffile.imwrite(tmp_path / "a.tif", (GRAY * float(gain) + offset).astype(dtype))
    assert_decodes_to(tmp_path / "a.tif", GRAY)


@pytest.mark.parametrize("no_data", [-9999, np.nan, -np.inf, np.finfo("f4").min, 1e30])
def test_read_image_excludes_no_data_and_hot_pixels_from_range(tmp_path, no_data):
    values = GRAY * np.float32(0.04) + 283
    values[:25], values[40, 40], values[41, 41] = no_data, 5000, 9000
    tifffile.imwrite(tmp_path / "a.tif", values)
    pixels = read_image(tmp_path / "a.tif").pixels[45:, :, 0]
    assert np.corrcoef(pixels.ravel(), GRAY[45:].ravel())[0, 1] > 0.99 and pixels.std() > 35


@pytest.mark.parametrize("suffix", ["tif", "png", "ppm", "jp2"])
@pytest.mark.parametrize("gain", [4, 16, 257])
def test_read_image_decodes_16_bit_rgb_at_full_depth(tmp_path, suffix, gain):
    path, samples = tmp_path / f"a.{suffix}", RGB.astype(np.uint16) * gain
    if suffix == "jp2":
        path.write_bytes(imagecodecs.jpeg2k_encode(samples, codecformat="jp2"))
    else:
        cv2.imwrite(str(path), samples[..., ::-1])
    assert_decodes_to(path, RGB)
    assert gain != 257 or np.array_equal(read_image(path).pixels, RGB)


@pytest.mark.parametrize(
    ("dtype", "band_count", "options"),
    [
        ("u2", 4, {"photometric": "minisblack", "planarconfig": "contig"}),
        ("u2", 5, {"photometric": "minisblack", "planarconfig": "separate", "compression": "lzw"}),
        ("u1", 6, {"photometric": "minisblack", "planarconfig": "contig", "bigtiff": True}),
        ("u2", 2, {"photometric": "minisblack", "planarconfig": "contig", "extrasamples": [0], "byteorder": ">"}),
        ("f4", 3, {"photometric": "rgb", "compression": "zlib", "predictor": True, "tile": (32, 32)}),
        ("f8", 3, {"photometric": "rgb", "planarconfig": "separate"}),
    ],
)
def test_read_image_uses_first_bands_of_multiband_tiff(tmp_path, dtype, band_count, options):
    samples = np.dstack([RGB, make_texture(1, 96, 64)])[..., :band_count].astype(dtype)
    is_planar = options.get("planarconfig") == "separate"
    tifffile.imwrite(tmp_path / "a.tif", np.moveaxis(samples, 2, 0) if is_planar else samples, **options)
    assert_decodes_to(tmp_path / "a.tif", RGB if band_count > 2 else RGB[..., 0])
    assert read_metadata(tmp_path / "a.tif").size == (96, 64)


def test_read_image_applies_tiff_orientation_and_min_is_white(tmp_path):
    stored = 4095 - np.rot90(GRAY).astype(np.uint16) * 16
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="miniswhite", extratags=[(274, "H", 1, 6, True)])
    assert_decodes_to(tmp_path / "a.tif", GRAY)
    assert (read_metadata(tmp_path / "a.tif").stored_size, read_image(tmp_path / "a.tif").size) == ((64, 96), (96, 64))


def test_read_image_reports_complex_tiff_and_raw_as_unsupported(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", GRAY.astype(np.complex64))
    tifffile.imwrite(tmp_path / "a.DNG", RGB)
    with pytest.raises(InputError, match=r"complex64\) is not supported"):
        read_image(tmp_path / "a.tif")
    with pytest.raises(InputError, match="RAW"):
        read_image(tmp_path / "a.DNG")


def test_read_metadata_excludes_tiff_overviews_from_page_count(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(RGB)
        writer.write(RGB[::2, ::2], subfiletype=1)
        writer.write(RGB)
    assert read_metadata(tmp_path / "a.tif").page_count == 2


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 2}])
def test_read_image_accepts_jpeg_without_end_marker_unless_truncated(tmp_path, options):
    path = tmp_path / "a.jpg"
    Image.fromarray(RGB).save(path, quality=90, **options)
    content, expected = path.read_bytes(), read_image(path).pixels
    for missing_count in (1, 2):
        path.write_bytes(content[:-missing_count])
        assert np.array_equal(read_image(path).pixels, expected) and read_image(path, 24).size == (96, 64)
    restart_offsets = [content.rindex(b"\xff\xd3")] if "restart_marker_blocks" in options else []
    for length in [len(content) - 40, len(content) * 3 // 4, *restart_offsets]:
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match="truncated"):
            read_image(path)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4", "f8"])
def test_read_mask_keeps_small_tiff_labels(tmp_path, dtype):
    labels = (GRAY // 86).astype(dtype) ** 7
    tifffile.imwrite(tmp_path / "mask.tif", labels)
    assert np.array_equal(read_mask(tmp_path / "mask.tif", (96, 64)), labels > 0)


def test_read_image_decodes_heic_without_encoder_package(tmp_path):
    register_heif_opener()
    Image.fromarray(RGB).save(tmp_path / "a.heic", quality=95)
    script = "import sys; sys.modules['pillow_heif'] = None; from wamcli.io.images import read_image\n"
    script += "sys.stdout.buffer.write(read_image(sys.argv[1]).pixels.tobytes())"
    decoded = np.frombuffer(subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.heic"]), np.uint8)
    assert abs(decoded.reshape(RGB.shape) - RGB.astype(float)).mean() < 6


def test_read_image_on_threads_preserves_warning_filters(tmp_path):
    Image.fromarray(make_texture(0, 640, 480)).save(tmp_path / "a.png")
    expected = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(read_image, [tmp_path / "a.png"] * 40))
    assert warnings.filters == expected
