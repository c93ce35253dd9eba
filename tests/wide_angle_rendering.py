"""The inside of a textured box, seen by panoramic, fisheye and perspective cameras whose poses are known exactly."""

from functools import cache

import cv2
import numpy as np
from PIL import Image

from tests.helpers import make_texture
from wamcli.colmap.cameras import Camera
from wamcli.geometry import make_pixel_grid

BOX_HALF_SIZE = np.array([2.0, 1.5, 2.0])
_TEXTURE_SIDE = 256
_PANORAMA_XMP = (
    b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    b'<rdf:Description xmlns:GPano="http://ns.google.com/photos/1.0/panorama/" GPano:ProjectionType="equirectangular"/>'
    b"</rdf:RDF></x:xmpmeta>"
)


def make_panorama_camera(width):
    return Camera("EQUIRECTANGULAR", (width, width // 2), (width, width // 2))


def make_fisheye_camera(side, field_of_view):
    """An equidistant camera whose image circle of `field_of_view` degrees touches the sides of the image."""
    focal_length = side / np.radians(field_of_view)
    return Camera("OPENCV_FISHEYE", (side, side), (focal_length, focal_length, side / 2, side / 2, 0, 0, 0, 0))


def make_pose(position, yaw=0):
    rotation = cv2.Rodrigues(np.radians([0, -yaw, 0]))[0]
    return np.c_[rotation, -rotation @ position]


def compute_rays(camera, points):
    """The unit rays of (..., 2) COLMAP pixels, by formulas that are independent of COLMAP and of `wamcli`."""
    if camera.model == "EQUIRECTANGULAR":
        longitude, latitude = np.moveaxis((points / camera.size - 0.5) * [2 * np.pi, np.pi], -1, 0)
        radius = np.cos(latitude)
        return np.stack([radius * np.sin(longitude), np.sin(latitude), radius * np.cos(longitude)], -1)
    normalized = (points - camera.params[2:4]) / camera.params[:2]
    radii = np.linalg.norm(normalized, axis=-1, keepdims=True) + 1e-12
    angles = np.arctan(radii) if camera.model == "PINHOLE" else radii
    return np.concatenate([normalized / radii * np.sin(angles), np.cos(angles)], -1)


def intersect_box(pose, rays):
    """The points at which (..., 3) `rays` of the camera at `pose` hit the box."""
    center, directions = -pose[:, :3].T @ pose[:, 3], rays @ pose[:, :3] + 1e-12
    distances = (np.sign(directions) * BOX_HALF_SIZE - center) / directions
    return center + directions * distances.min(-1, keepdims=True)


@cache
def _make_wall_textures():
    """The textures of the six walls, side by side."""
    return cv2.GaussianBlur(make_texture(5, 6 * _TEXTURE_SIDE, _TEXTURE_SIDE), (0, 0), 0.7).clip(40, 255)


def render_box(camera, pose):
    """No wall has a black pixel. A fisheye image is black outside its image circle."""
    pixels = make_pixel_grid(camera.size) + 0.5
    points = intersect_box(pose, compute_rays(camera, pixels)) / BOX_HALF_SIZE
    axes = abs(points).argmax(-1)[..., None]
    normal, first, second = (np.take_along_axis(points, (axes + offset) % 3, -1) for offset in range(3))
    coordinates = np.concatenate([first + 2 * (2 * axes + (normal > 0)), second], -1)
    coordinates = ((coordinates + 1) * _TEXTURE_SIDE / 2 - 0.5).astype(np.float32)
    image = cv2.remap(_make_wall_textures(), coordinates, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    if camera.model == "OPENCV_FISHEYE":
        image[np.linalg.norm(pixels - camera.params[2:4], axis=-1) > camera.size[0] / 2] = 0
    return image


def save_box_view(path, camera, pose, is_tagged=False):
    """With `is_tagged`, the file has the XMP tag of an equirectangular panorama."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(render_box(camera, pose)).save(path, quality=95, **({"xmp": _PANORAMA_XMP} if is_tagged else {}))
