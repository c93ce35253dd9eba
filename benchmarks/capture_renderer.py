"""A ray caster for textured rectangles and any COLMAP camera. The world's y axis points down."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import numba
import numpy as np
import pycolmap
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from wamcli.geometry import make_pixel_grid

SUPERSAMPLING = 2  # rays per pixel and axis
MIPMAP_LEVEL_COUNT = 6
NOISE_SIGMA = 1.5  # in 8-bit levels
SKY_COLOR = (170, 195, 225)


@dataclass(frozen=True)
class Face:
    """A rectangle, visible from the side on which its texture is not mirrored."""

    vectors: ArrayLike  # (3, 3): the texture's top-left corner, its top edge and its left edge
    texture: np.ndarray  # square RGB, of the same size for all faces

    def transform(self, cam_from_world: np.ndarray) -> Self:
        vectors = np.asarray(self.vectors, float) @ cam_from_world[:, :3].T
        vectors[0] += cam_from_world[:, 3]
        return type(self)(vectors, self.texture)


def make_pose(center: ArrayLike, yaw: float = 0, pitch: float = 0, roll: float = 0) -> np.ndarray:
    """Return the (3, 4) cam_from_world. In degrees, a positive `yaw` turns right and a positive `pitch` up."""
    rotation = Rotation.from_euler("YXZ", [yaw, pitch, roll], degrees=True).as_matrix().T
    return np.c_[rotation, -rotation @ center]


@numba.njit(fastmath=True)
def cast_rays(rays: np.ndarray, ray_angle: float, faces: np.ndarray, mipmaps: tuple[np.ndarray, ...]) -> np.ndarray:
    """Return the colors of (n, 3) unit `rays` from the origin, which are `ray_angle` radians apart.

    A point p on a ray has the face coordinates (u, v, 1) = `faces[i]` @ p.
    """
    colors = np.empty(rays.shape, np.float32)
    scales = np.sqrt((faces**2).sum(2))
    for ray_index in range(len(rays)):
        x, y, z = rays[ray_index, 0], rays[ray_index, 1], rays[ray_index, 2]
        hit, hit_u, hit_v, max_inverse_distance = -1, 0.0, 0.0, 0.0
        for i in range(len(faces)):
            w = faces[i, 2, 0] * x + faces[i, 2, 1] * y + faces[i, 2, 2] * z
            if w > max_inverse_distance:
                u = faces[i, 0, 0] * x + faces[i, 0, 1] * y + faces[i, 0, 2] * z
                v = faces[i, 1, 0] * x + faces[i, 1, 1] * y + faces[i, 1, 2] * z
                if 0 <= u <= w and 0 <= v <= w:
                    hit, hit_u, hit_v, max_inverse_distance = i, u / w, v / w, w
        if hit < 0:
            for channel in range(3):
                colors[ray_index, channel] = SKY_COLOR[channel]
            continue
        # The ray's footprint in texels: the geometric mean of its two axes.
        footprint = ray_angle * np.sqrt(scales[hit, 0] * scales[hit, 1] * scales[hit, 2] / max_inverse_distance**3)
        texture = mipmaps[min(int(np.log2(max(1, 2 * footprint * mipmaps[0].shape[1]))), len(mipmaps) - 1)]
        side = texture.shape[1]
        u, v = min(max(hit_u * side - 0.5, 0), side - 1.001), min(max(hit_v * side - 0.5, 0), side - 1.001)
        column, row, u, v = int(u), int(v), u - int(u), v - int(v)
        for channel in range(3):
            top = (1 - u) * texture[hit, row, column, channel] + u * texture[hit, row, column + 1, channel]
            bottom = (1 - u) * texture[hit, row + 1, column, channel] + u * texture[hit, row + 1, column + 1, channel]
            colors[ray_index, channel] = (1 - v) * top + v * bottom
    return colors


def render_images(
    camera: pycolmap.Camera, poses: Sequence[np.ndarray], faces: Sequence[Face], fixed_faces: Sequence[Face] = ()
) -> list[np.ndarray]:
    """Return an RGB image for each cam_from_world. `fixed_faces` are in camera coordinates, and so never move."""
    size = (camera.width, camera.height)
    pixels = (make_pixel_grid((SUPERSAMPLING * size[0], SUPERSAMPLING * size[1])) + 0.5) / SUPERSAMPLING
    is_lit = np.ones(pixels.shape[:2], bool)
    if "FISHEYE" in camera.model.name:
        is_lit = np.linalg.norm(pixels - np.divide(size, 2), axis=-1) < min(size) / 2 - 0.5
    rays = np.zeros((*is_lit.shape, 3))
    rays[is_lit] = camera.cam_ray_from_img(pixels[is_lit])
    ray_angle = np.linalg.norm(np.diff(rays[len(rays) // 2, rays.shape[1] // 2 :][:2], axis=0))
    mipmaps = [np.stack([face.texture for face in [*faces, *fixed_faces]])]
    while len(mipmaps) < MIPMAP_LEVEL_COUNT:
        mipmaps.append(np.stack([cv2.resize(x, None, None, 0.5, 0.5, cv2.INTER_AREA) for x in mipmaps[-1]]))
    images, rng = [], np.random.default_rng(0)
    for pose in poses:
        vectors = np.array([face.vectors for face in [*(face.transform(pose) for face in faces), *fixed_faces]], float)
        bases = vectors[:, [1, 2, 0]].mT
        is_front_facing = np.linalg.det(bases) > 1e-9
        face_from_cam, textures = np.linalg.inv(bases[is_front_facing]), tuple(x[is_front_facing] for x in mipmaps)
        colors = cast_rays(rays.reshape(-1, 3), ray_angle, face_from_cam, textures).reshape(rays.shape)
        colors[~is_lit] = 0
        image = cv2.resize(colors, size, interpolation=cv2.INTER_AREA)
        images.append((image + rng.normal(0, NOISE_SIGMA, image.shape)).round().clip(0, 255).astype(np.uint8))
    return images
