"""Initial cameras from EXIF tags."""

import pytest
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import IFDRational

from wamcli.colmap.cameras import CameraOptions, make_cameras
from wamcli.io.image_records import find_scene_images

SIZE = (90, 60)
Tag = ExifTags.Base


def make_sensor_tags(width, height=None):
    """Return the tags of a 32 mm lens on a 36 mm, 5,400 px sensor: a focal length of 80 px at a long side of 90 px."""
    tags = {
        Tag.FocalLength: IFDRational(32),
        Tag.FocalPlaneXResolution: IFDRational(1500),
        Tag.FocalPlaneResolutionUnit: 3,
    }
    return tags | {Tag.ExifImageWidth: width} | ({Tag.ExifImageHeight: height} if height else {})


@pytest.mark.parametrize(
    ("tags", "size", "focal_length", "is_known", "warning_count"),
    [
        (make_sensor_tags(5400), SIZE, 80, True, 0),
        (make_sensor_tags(5400, 3600), (60, 90), 80, True, 0),
        (make_sensor_tags(5400, 3600), (90, 50), 80, False, 0),
        (make_sensor_tags(5400) | {Tag.FocalLengthIn35mmFilm: 1}, SIZE, 80, True, 1),
        (make_sensor_tags(5400) | {Tag.FocalLength: IFDRational(0, 0)}, SIZE, 108, False, 0),
        (make_sensor_tags(90, 60), SIZE, 108, False, 1),
        (make_sensor_tags(5401) | {Tag.FocalLength: 32.0, Tag.FocalPlaneXResolution: 1500.3}, SIZE, 80, True, 0),
        ({Tag.FocalLengthIn35mmFilm: 1}, SIZE, 108, False, 1),
        ({Tag.FocalLengthIn35mmFilm: 65535}, SIZE, 108, False, 1),
        ({}, (66000, 20), 79200, False, 0),
    ],
)
def test_make_cameras_uses_only_plausible_exif_focal_length(
    colmap_runner, tmp_path, tags, size, focal_length, is_known, warning_count
):
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = tags
    Image.new("L", size).save(tmp_path / "a.png", exif=exif.tobytes())
    [camera], _, warnings = colmap_runner.call(make_cameras, find_scene_images(tmp_path).records, CameraOptions())
    assert camera.params == pytest.approx((focal_length, size[0] / 2, size[1] / 2, 0), rel=1e-3)
    assert (camera.size, camera.has_prior_focal_length, len(warnings)) == (size, is_known, warning_count)
