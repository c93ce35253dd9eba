"""A corner of a textured room, seen by cameras whose poses and depths are known exactly."""

from functools import cache

import cv2
import numpy as np
from PIL import ExifTags, Image
from pillow_heif import register_heif_opener

from tests.helpers import make_texture
from wamcli.geometry import make_pixel_grid
from wamcli.io.poses import encode_pose
from wamcli.training.depth_views import RadialCamera

WALLS = np.array([[0.55, 0, 1], [-0.55, 0, 1], [0, 1.1, 1]]) / 4  # planes n . x = 1


def make_camera(degrees, size):
    rotation = cv2.Rodrigues(np.radians([5 * np.sin(degrees), degrees, 0]))[0]
    return RadialCamera(
        1.1 * size[0], (np.array(size) - 1) / 2, 0, np.c_[rotation, [0, 0, 3.3] - rotation @ [0, 0, 3.3]]
    )


def intersect_room(camera, pixels):
    """The points of the room coordinates these pixels, and their depths."""
    rays = camera.unproject(pixels, np.ones(pixels.shape[:-1])) - camera.position
    distances = (1 - WALLS @ camera.position) / (rays @ WALLS.T)
    depth = np.where(distances > 0, distances, np.inf).min(-1)
    return camera.position + rays * depth[..., None], depth


@cache
def _make_wall_texture(side):
    return make_texture(9, side, side)


def render_view(camera, size):
    """The image, and its depth map."""
    world, depth = intersect_room(camera, make_pixel_grid(size))
    side = int(2.5 * size[0])
    coordinates = (world[..., :2] * size[0] / 4 + side / 2).astype(np.float32)
    return cv2.remap(
        _make_wall_texture(side), coordinates, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT
    ), depth


def get_image_size(camera):
    return tuple((2 * camera.principal_point + 1).round().astype(int).tolist())


def save_view(path, camera, turned=False, gps=None):
    """A `turned` image is stored on its side, as a phone does."""
    register_heif_opener()
    path.parent.mkdir(parents=True, exist_ok=True)
    image, exif = Image.fromarray(render_view(camera, get_image_size(camera))[0]), Image.Exif()
    if turned:
        image, exif[ExifTags.Base.Orientation] = image.transpose(Image.Transpose.ROTATE_90), 6
    if gps:
        exif[ExifTags.IFD.GPSInfo] = {1: "N", 2: (gps[0], 0, 0), 3: "W", 4: (-gps[1], 0, 0), 5: b"\0", 6: gps[2]}
    image.save(path, quality=95, exif=exif.tobytes())


def format_camera(camera):
    return "PINHOLE " + " ".join(
        map(str, [*get_image_size(camera), camera.focal_length, camera.focal_length, *camera.principal_point + 0.5])
    )


def format_pose(camera):
    return " ".join(map(str, encode_pose(camera.cam_from_world)))


def save_model(directory, cameras):
    """A COLMAP text model without points, from cameras by name."""
    directory.mkdir(parents=True)
    rows = list(enumerate(cameras.items(), 1))
    (directory / "cameras.txt").write_text("".join(f"{n} {format_camera(camera)}\n" for n, (_, camera) in rows))
    (directory / "images.txt").write_text(
        "".join(f"{n} {format_pose(camera)} {n} {name}\n\n" for n, (name, camera) in rows)
    )
    (directory / "points3D.txt").touch()


def save_room(directory, angles, size=(320, 240)):
    cameras = {f"{index}.png": make_camera(degrees, size) for index, degrees in enumerate(angles)}
    for name, camera in cameras.items():
        save_view(directory / name, camera)
    return cameras
