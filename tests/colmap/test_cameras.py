"""Assigning cameras to images."""

import pytest
from PIL import ExifTags, Image

from tests.helpers import make_texture
from wamcli.colmap.cameras import CameraOptions, find_mirrored_images, is_majority_mirrored, make_cameras
from wamcli.errors import InputError
from wamcli.io.image_records import find_scene_images


def save_image(path, focal_length_35mm=None, size=(90, 60), orientation=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    if focal_length_35mm:
        exif.update({ExifTags.Base.Make: "Make", ExifTags.Base.Model: "Model"})
        exif[ExifTags.IFD.Exif] = {ExifTags.Base.FocalLengthIn35mmFilm: focal_length_35mm}
    if orientation:
        exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(make_texture(0, *size)).save(path, exif=exif.tobytes())


@pytest.mark.parametrize(
    ("sharing", "expected"),
    [("auto", [0, 0, 1, 2, 2]), ("single", [0] * 5), ("per-folder", [0, 0, 0, 1, 1]), ("per-image", [0, 1, 2, 3, 4])],
)
def test_make_cameras_follows_colmap_sharing_modes(colmap_runner, tmp_path, sharing, expected):
    for name, focal_length in {"a/0.jpg": 72, "a/1.webp": 72, "a/2.jpg": 36, "b/3.jpg": None, "b/4.jpg": None}.items():
        save_image(tmp_path / name, focal_length)
    records = find_scene_images(tmp_path).records
    cameras, camera_indices, _ = colmap_runner.call(make_cameras, records, CameraOptions(sharing=sharing))
    assert camera_indices == expected and cameras[0].has_prior_focal_length
    assert cameras[0].params == pytest.approx((180, 45, 30, 0), rel=0.03)
    assert sharing == "single" or (cameras[-1].params[0], cameras[-1].has_prior_focal_length) == (108, False)


def test_make_cameras_rejects_one_camera_for_two_sizes(colmap_runner, tmp_path):
    save_image(tmp_path / "0.jpg")
    save_image(tmp_path / "1.jpg", size=(60, 90))
    with pytest.raises(InputError, match=r"1\.jpg: is stored as 60x90"):
        colmap_runner.call(make_cameras, find_scene_images(tmp_path).records, CameraOptions(sharing="single"))


@pytest.mark.parametrize(("orientations", "expected_majority"), [((2, 1, 1), False), ((1, 2, 2), True)])
def test_mirroring_is_relative_to_majority(tmp_path, orientations, expected_majority):
    for index, orientation in enumerate(orientations):
        save_image(tmp_path / f"{index}.jpg", orientation=orientation)
    records = find_scene_images(tmp_path).records
    assert is_majority_mirrored(records) == expected_majority and find_mirrored_images(records) == records[:1]
