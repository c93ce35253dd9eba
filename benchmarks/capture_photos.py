"""Captures of real images: the cases, the scenes with a reference model, and variations of those scenes."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, ImageDraw, ImageFont

from benchmarks.capture_format import Capture, Poses, encode_jpeg, get_model_poses
from wamcli.colmap.model import read_model
from wamcli.io.poses import read_poses

CASES: dict[str, dict[str, Any]] = {
    "dashboard": {},
    "digital-zoom": {},
    "fisheye-180": {"camera_model": "OPENCV_FISHEYE", "constraints": {"focal_length": 254.65}},
    "forward-video": {},
    "forward-walk": {"constraints": {"moves_forward": True}},
    "panorama-360": {"constraints": {"camera_model": "EQUIRECTANGULAR"}},
    "similar-buildings": {"groups": [["g10.jpg", "g11.jpg", "g12.jpg"], ["s8.jpg", "s9.jpg", "s10.jpg"]]},
    "timestamp": {},
    "tripod": {"is_pure_rotation": True},
    "turntable": {"constraints": {"turn_degrees": [23, 31]}},
}
SCENES = ["castle", "fountain", "notre_dame", "redkitchen", "reichstag"]
VARIATION_SIDE = 640
FOCAL_LENGTH_35MM = 32  # of castle and fountain: 949 px at a width of 1056

Edit = Callable[[Image.Image, int], bytes]  # from an image and its index in the capture to a JPEG


def make_exif(has_make: bool, zoom_ratio: float | None = None) -> Image.Exif:
    exif, tags = Image.Exif(), ExifTags.Base
    if has_make:
        exif.update({tags.Make: "Example", tags.Model: "Phone 1"})
    exif[ExifTags.IFD.Exif] = {tags.FocalLength: 5.4, tags.FocalLengthIn35mmFilm: FOCAL_LENGTH_35MM} | (
        {tags.DigitalZoomRatio: zoom_ratio} if zoom_ratio else {}
    )
    return exif


def keep_image(image: Image.Image, index: int) -> bytes:
    return encode_jpeg(image)


def add_exif_without_make(image: Image.Image, index: int) -> bytes:
    return encode_jpeg(image, exif=make_exif(has_make=False))


def add_hood(image: Image.Image, index: int, texture_path: Path) -> bytes:
    """A curved hood and a slanted windshield pillar, whose brightness varies between frames."""
    (width, height), mask = image.size, Image.new("L", image.size)
    ImageDraw.Draw(mask).ellipse([-0.1 * width, 0.8 * height, 1.1 * width, 1.4 * height], 255)
    ImageDraw.Draw(mask).polygon([(0, 0), (0.05 * width, 0), (0.16 * width, height), (0, height)], 255)
    texture = Image.open(texture_path).resize(image.size).point(lambda value: value * (0.8 + 0.1 * (index % 3)))
    return encode_jpeg(Image.composite(texture, image, mask))


def add_logo(image: Image.Image, index: int) -> bytes:
    """A translucent logo in the top-right corner."""
    draw, left = ImageDraw.Draw(image, "RGBA"), image.width - 190
    draw.rounded_rectangle([left, 14, left + 176, 92], 18, (20, 40, 140, 200), "white", 2)
    draw.regular_polygon((left + 34, 53, 26), 5, fill="gold")
    draw.text((left + 68, 24), "CITY 24\nlive news", "white", ImageFont.load_default(24))
    return encode_jpeg(image)


def add_timestamp(image: Image.Image, index: int) -> bytes:
    """Two thin lines of text, along the top and bottom edges."""
    draw = partial(
        ImageDraw.Draw(image).text, fill="yellow", font=ImageFont.load_default(13), stroke_width=1, stroke_fill="black"
    )
    draw((6, 3), f"CAM 02   2024-05-17 14:32:{7 * index:02}   N 46.5191 E 6.5668   ISO 200   F2.8   1/250   REC 1080P")
    draw((image.width - 200, image.height - 18), f"UNIT 7731-B   FRAME {210 * index:05}")
    return encode_jpeg(image)


def apply_digital_zoom(image: Image.Image, index: int, is_tagged: bool) -> bytes:
    ratio = [1, 1.5, 1, 1, 2][index % 5]
    box = [side / 2 * (1 + sign / ratio) for sign in (-1, 1) for side in image.size]
    return encode_jpeg(image.resize(image.size, box=box), exif=make_exif(True, ratio if is_tagged else None))


def read_reference_poses(scene_directory: Path) -> Poses:
    return get_model_poses(read_model(scene_directory / "reference"))


def read_image_files(directory: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted((directory / "images").iterdir())}


def write_cases(case_directory: Path, output_directory: Path) -> None:
    for name, fields in CASES.items():
        image_files, pose_path = read_image_files(case_directory / name), case_directory / name / "true-poses.txt"
        poses = read_poses(pose_path, image_files) if pose_path.exists() else {}
        capture = Capture(f"case {name}", poses=poses, **{"groups": [list(image_files)]} | fields)
        capture.write(output_directory / f"case-{name}", image_files)


def write_scenes(scene_directory: Path, output_directory: Path) -> None:
    for name in SCENES:
        poses = read_reference_poses(scene_directory / name)
        capture = Capture(f"scene {name}", [list(poses)], poses)
        capture.write(output_directory / name, read_image_files(scene_directory / name))


def write_variations(scene_directory: Path, output_directory: Path) -> None:
    hood_path = scene_directory / "redkitchen/images/frame-000050.jpg"
    variations: dict[str, tuple[Edit, dict[str, slice]]] = {
        "hood": (partial(add_hood, texture_path=hood_path), {"fountain": slice(1, 9)}),
        "logo": (add_logo, {"castle": slice(8, 16)}),
        "timestamp": (add_timestamp, {"castle": slice(20, 28)}),
        "zoom-tagged": (partial(apply_digital_zoom, is_tagged=True), {"castle": slice(8)}),
        "zoom-untagged": (partial(apply_digital_zoom, is_tagged=False), {"fountain": slice(2, 10)}),
        "exif-without-make": (add_exif_without_make, {"castle": slice(10, 25)}),
        "every-fourth": (keep_image, {"castle": slice(None, None, 4)}),
        "two-scenes": (keep_image, {"fountain": slice(2, 8), "redkitchen": slice(6)}),
    }
    for variation_name, (edit, selections) in variations.items():
        groups, poses, image_files = [], {}, {}
        for scene_name, selection in selections.items():
            selected_poses = dict(list(read_reference_poses(scene_directory / scene_name).items())[selection])
            groups.append(list(selected_poses))
            poses |= selected_poses
            for index, name in enumerate(selected_poses):
                image = Image.open(scene_directory / scene_name / "images" / name)
                image.thumbnail((VARIATION_SIDE, VARIATION_SIDE), Image.Resampling.LANCZOS, None)
                image_files[name] = edit(image, index)
        capture = Capture(f"variation of {' and '.join(selections)}", groups, poses)
        capture.write(output_directory / f"varied-{variation_name}", image_files)
