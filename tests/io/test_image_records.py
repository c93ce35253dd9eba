"""Each file of a scene is either used as an image or a mask, or reported as skipped."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from tests.helpers import FAST_ARGUMENTS, make_texture
from tests.rendering import save_room
from wamcli import InputError
from wamcli.io.image_records import find_scene_images
from wamcli.visualization.saving import save_figure

SIZE = (90, 60)
MASK = np.tile(np.arange(90) >= 48, (60, 1))


def save_image(path, pixels=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(make_texture(0, *SIZE) if pixels is None else pixels).save(path, **options)


def save_mask(path):
    save_image(path, MASK * np.uint8(255))


def test_find_scene_images_reads_all_supported_suffixes(tmp_path):
    formats = {"a.jfif": "JPEG", "b.JPE": "JPEG", "c.jp2": "JPEG2000", "d.mpo": "MPO", "e.pnm": "PPM"}
    for name, image_format in formats.items():
        save_image(tmp_path / name, format=image_format)
    scene_images = find_scene_images(tmp_path)
    assert [record.name for record in scene_images.records] == list(formats) and not scene_images.skipped
    assert all(
        abs(record.read_image().pixels - make_texture(0, *SIZE).astype(float)).mean() < 12
        for record in scene_images.records
    )


def test_find_scene_images_reports_skipped_files(tmp_path):
    image_directory = tmp_path / "images"
    save_image(image_directory / "pages.tif", save_all=True, append_images=[Image.new("RGB", SIZE)])
    save_image(image_directory / "no_suffix", format="JPEG")
    save_image(tmp_path / "top.jpg")
    for name in ("clip.MP4", "raw.nef", "notes.txt"):
        (image_directory / name).write_text("content")
    scene_images = find_scene_images(tmp_path)
    assert [record.name for record in scene_images.records] == ["pages.tif"]
    expected = {
        *(str(image_directory / name) for name in ("pages.tif", "no_suffix", "clip.MP4", "raw.nef")),
        str(tmp_path / "top.jpg"),
    }
    assert {line.split(": ")[0] for line in scene_images.skipped} == expected


def test_find_scene_images_excludes_figures_and_dense_workspaces(tmp_path):
    for name in ("a.jpg", "day/images/b.jpg", "dense/0/images/a.jpg", "workspace/images/a.jpg"):
        save_image(tmp_path / name)
    (tmp_path / "workspace/stereo").mkdir()
    for suffix in ("jpg", "png", "webp"):
        save_figure(tmp_path / f"plot.{suffix}", Figure(figsize=(1, 1)))
    scene_images = find_scene_images(tmp_path)
    assert [record.name for record in scene_images.records] == ["a.jpg", "day/images/b.jpg"] and len(
        scene_images.skipped
    ) == 2


@pytest.mark.parametrize(
    "name", ["é.JPG.png", "é.jpg.png", "é.png", "é.jpg", "é.TIF", "é.bmp", "é.JPG.webp", "e\u0301.png"]
)
def test_find_scene_images_accepts_mask_with_any_image_suffix(tmp_path, name):
    save_image(tmp_path / "images/sub/é.JPG")
    save_mask(tmp_path / "masks/sub" / name)
    [record] = find_scene_images(tmp_path).records
    assert np.array_equal(record.read_mask(), MASK)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["b_mask.png"], r"b_mask.png: .* named b.jpg.png or b.png"),
        (["a.png", "a.tif"], "remove one"),
        ([], "no masks"),
    ],
)
def test_find_scene_images_rejects_unmatched_ambiguous_or_missing_masks(tmp_path, names, message):
    save_image(tmp_path / "images/a.jpg")
    save_image(tmp_path / "images/b.jpg")
    (tmp_path / "custom_masks").mkdir()
    for name in names:
        save_mask(tmp_path / "custom_masks" / name)
    with pytest.raises(InputError, match=message):
        find_scene_images(tmp_path, tmp_path / "custom_masks")


def test_colmap_import_fails_on_truncated_mask(wam, tmp_path):
    save_room(tmp_path / "images", [-5, 0, 5], SIZE)
    save_image(path := tmp_path / "masks/1.png")
    path.write_bytes(path.read_bytes()[:3000])
    assert wam("colmap-import", tmp_path, "-q", *FAST_ARGUMENTS).is_input_error(path, "truncated")
