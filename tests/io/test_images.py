"""Orientation, downscaling, transparency and masks."""

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from tests.helpers import SHARED_DATA, make_texture, needs_shared
from wamcli import InputError
from wamcli.geometry import get_size, make_pixel_grid, transform_points
from wamcli.io.images import read_image, read_mask

FORMATS_DIRECTORY = SHARED_DATA / "image-forms"
# For each EXIF orientation, the stored pixels as a function of the upright pixels.
STORED_FROM_UPRIGHT = {
    1: lambda pixels: pixels,
    2: lambda pixels: pixels[:, ::-1],
    3: lambda pixels: pixels[::-1, ::-1],
    4: lambda pixels: pixels[::-1],
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: np.rot90(pixels),
    7: lambda pixels: pixels[::-1, ::-1].swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}


def compute_mean_difference(first, second):
    return np.abs(first.astype(float) - second).mean()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "heic"])
@pytest.mark.parametrize("orientation", STORED_FROM_UPRIGHT)
def test_read_image_applies_exif_orientation(tmp_path, orientation, suffix):
    pillow_heif.register_heif_opener()
    upright, path, exif = make_texture(0, 96, 64), tmp_path / f"a.{suffix}", Image.Exif()
    exif[274] = orientation
    Image.fromarray(STORED_FROM_UPRIGHT[orientation](upright)).save(
        path, exif=exif.tobytes(), **({} if suffix == "tiff" else {"quality": 95})
    )
    for long_side in (None, 48):
        decoded = read_image(path, long_side)
        assert decoded.size == (96, 64)
        assert compute_mean_difference(decoded.pixels, read_image(upright, long_side).pixels) < 8


@pytest.mark.parametrize("seed", range(8))
def test_read_image_preserves_coordinates_when_downscaling(tmp_path, seed):
    rng = np.random.default_rng(seed)
    size = tuple(rng.integers(900, 1500, 2).tolist())
    center = rng.uniform(0.6, 0.85, 2) * size
    gaussian = 255 * np.exp(-((make_pixel_grid(size) - center) ** 2).sum(-1) / (2 * 30**2))
    path, exif = tmp_path / ("a.jpg" if seed % 4 else "a.png"), Image.Exif()
    exif[274] = seed + 1
    Image.fromarray(STORED_FROM_UPRIGHT[seed + 1](gaussian.round().astype(np.uint8))).save(path, quality=98, exif=exif)
    decoded = read_image(path, int(rng.integers(110, 500)))
    weights = decoded.pixels[..., :1].astype(float) ** 2
    centroid = (make_pixel_grid(get_size(decoded.pixels)) * weights).sum((0, 1)) / weights.sum()
    np.testing.assert_allclose(transform_points(decoded.original_from_pixels, centroid), center, atol=0.1)


@pytest.mark.parametrize(("dtype", "gain"), [(np.uint16, 257), (np.float32, 1 / 255)])
def test_read_image_preserves_brightness_of_full_range_gray(tmp_path, dtype, gain):
    gray = make_texture(1)[..., 0]
    Image.fromarray(gray.astype(dtype) * dtype(gain)).save(tmp_path / "a.tif")
    assert compute_mean_difference(read_image(tmp_path / "a.tif").pixels[..., 0], gray) < 1


def test_read_image_makes_transparent_pixels_white(tmp_path):
    rgba = np.dstack([make_texture(2), np.full((240, 320), 255, np.uint8)])
    rgba[:100, :, 3] = 0
    Image.fromarray(rgba).save(tmp_path / "a.png")
    pixels = read_image(tmp_path / "a.png").pixels
    assert (pixels[:100] == 255).all()
    assert np.array_equal(pixels[100:], rgba[100:, :, :3])


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "I;16", "ones", "alpha", "jpeg"])
def test_read_mask_supports_image_mode(tmp_path, mode):
    mask = np.zeros((40, 60), bool)
    mask[5:21, 11:50] = True
    mask_image, path = Image.fromarray(mask * np.uint8(255)), tmp_path / ("m.jpg" if mode == "jpeg" else "m.png")
    images_by_mode = {
        "ones": Image.fromarray(mask.astype(np.uint8)),
        "alpha": Image.merge("LA", [Image.new("L", (60, 40)), mask_image]),
        "jpeg": mask_image,
    }
    (images_by_mode.get(mode) or mask_image.convert(mode)).save(path)
    assert np.array_equal(read_mask(path, (60, 40)), mask)
    with pytest.raises(InputError, match="is 60x40, but its image is 40x60"):
        read_mask(path, (40, 60))


@pytest.mark.parametrize("array", [np.zeros((50, 50)), np.zeros((3, 50, 50), np.uint8), np.zeros((0, 9), np.uint8)])
def test_read_image_rejects_invalid_array(array):
    with pytest.raises(InputError, match="must be uint8"):
        read_image(array)


@needs_shared
def test_read_image_is_consistent_across_formats(matcher):
    directory = FORMATS_DIRECTORY / "same-picture"
    for path in directory.iterdir():
        reference = directory / ("video-001.cmyk.png" if "cmyk" in path.name else "video-001.png")
        gray_images = [
            np.array(Image.fromarray(read_image(image_path).pixels).convert("L")) for image_path in (path, reference)
        ]
        assert compute_mean_difference(*gray_images) < 4, path
        matches = matcher.match(directory / "video-001.png", path)
        assert matches.inliers.sum() > 100, path
        assert np.median(abs(matches.keypoints0 - matches.keypoints1)) < 0.2, path


@needs_shared
def test_read_image_decodes_png_suite(matcher):
    for path in (FORMATS_DIRECTORY / "png").glob("*.png"):
        noninterlaced_path = path.with_name(path.name.replace("basi", "basn"))
        assert np.array_equal(read_image(path).pixels, read_image(noninterlaced_path).pixels)
        matches = matcher.match(path, noninterlaced_path)
        assert abs(matches.keypoints0 - matches.keypoints1)[matches.inliers].max(initial=0) < 3, path
    assert read_image(FORMATS_DIRECTORY / "png" / "basn0g16.png").pixels.mean() == pytest.approx(144.2, abs=1)


@needs_shared
def test_read_image_orients_real_exif_images():
    first, *others = (
        read_image(FORMATS_DIRECTORY / "exif" / f"Portrait_{orientation}.jpg", 600) for orientation in range(1, 9)
    )
    for other in others:
        assert other.size == (1200, 1800)
        assert compute_mean_difference(other.pixels, first.pixels) < 2.5
