"""Static regions, and the masks that are written for them."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.helpers import make_texture
from wamcli.io.image_records import read_image_record
from wamcli.sfm.options import StaticRegionOptions
from wamcli.sfm.static_masks import find_static_regions, write_mask
from wamcli.sfm.static_regions import remove_static_tracks
from wamcli.sfm.tracks import Observations

OPTIONS = StaticRegionOptions()


def save_records(directory, images, exif=b""):
    for index, pixels in enumerate(images):
        Image.fromarray(pixels).save(directory / f"{index}.png", exif=exif)
    return [read_image_record(f"{index}.png", directory / f"{index}.png") for index in range(len(images))]


@pytest.mark.parametrize("has_traffic", [False, True])
def test_camera_that_stops_for_some_frames_has_no_static_region(tmp_path, has_traffic):
    street = make_texture(0, 640, 240)
    images = [street[:, offset : offset + 320].copy() for offset in (0, 40, 80, 80, 80, 80, 120, 160, 200)]
    for index in range(2, 6) if has_traffic else ():
        images[index][150:, 40 * index : 40 * index + 80] = make_texture(index, 80, 90)
    assert not list(find_static_regions(save_records(tmp_path, images), None, None, OPTIONS))


def test_edges_parallel_to_the_motion_are_not_static(tmp_path):
    images = [make_texture(seed) for seed in range(5)]
    for pixels in images:
        pixels[150:] = make_texture(9)[150:, :1]
    assert not list(find_static_regions(save_records(tmp_path, images), None, None, OPTIONS))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_written_mask_reads_back_upright_and_keeps_the_users_mask(tmp_path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    [record] = save_records(tmp_path, [make_texture(0, 40, 30)], exif.tobytes())
    first, second = np.random.default_rng(0).random((2, *record.metadata.size[::-1])) < 0.3
    masked = write_mask(write_mask(record, first, tmp_path / "first"), second, tmp_path / "second")
    assert np.array_equal(masked.read_mask(), ~first & ~second) and masked.digest != record.digest


@pytest.mark.parametrize(("motion", "expected_count"), [(20, 30), (0, 40)])
def test_tracks_that_stay_in_place_are_removed_only_if_others_move(tmp_path, motion, expected_count):
    points = np.random.default_rng(0).uniform(0, 200, (40, 2))
    offsets = motion * (np.arange(40) >= 10)[:, None]
    observations = [Observations(np.arange(40), points), Observations(np.arange(40), points + offsets)]
    result = remove_static_tracks(save_records(tmp_path, [make_texture(0)] * 2), observations, [(0, 1)], OPTIONS)
    assert [part.track_ids.tolist() for part in result] == [list(range(40 - expected_count, 40))] * 2
