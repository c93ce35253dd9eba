"""Images with a camera and a depth map, and point transfer between them."""

from dataclasses import dataclass, replace

import cv2
import numpy as np
from scipy.spatial import Delaunay

from wamcli.geometry import BORDER_COLOR, get_size, is_inside, make_pixel_grid, sample_nearest
from wamcli.kernels.jit import jit_kernel

DEPTH_STRIDE = 4  # pixels between the samples of a depth map


@jit_kernel
def _project_points(
    points: np.ndarray, pose: np.ndarray, focal_length: float, principal_point: np.ndarray, radial: float
) -> np.ndarray:
    result = np.empty_like(points)
    for n in range(len(points)):
        for i in range(3):
            result[n, i] = (
                pose[i, 0] * points[n, 0] + pose[i, 1] * points[n, 1] + pose[i, 2] * points[n, 2] + pose[i, 3]
            )
        x, y = result[n, 0] / result[n, 2], result[n, 1] / result[n, 2]
        distortion = radial * (x * x + y * y)
        scale = focal_length * (1 + distortion) if result[n, 2] > 0 and distortion > -0.3 else np.nan
        result[n, 0], result[n, 1] = scale * x + principal_point[0], scale * y + principal_point[1]
    return result


@jit_kernel
def _unproject_pixels(
    pixels: np.ndarray, depth: np.ndarray, pose: np.ndarray, focal_length: float, principal_point: np.ndarray,
    radial: float,
) -> np.ndarray:  # fmt: skip
    points = np.empty((len(pixels), 3))
    for n in range(len(pixels)):
        x, y = (pixels[n, 0] - principal_point[0]) / focal_length, (pixels[n, 1] - principal_point[1]) / focal_length
        scale = 1.0
        for _ in range(4):  # Undistort by fixed-point iteration.
            scale = 1 / (1 + radial * (x * x + y * y) * scale * scale)
        x, y, z = x * scale * depth[n] - pose[0, 3], y * scale * depth[n] - pose[1, 3], depth[n] - pose[2, 3]
        for i in range(3):
            points[n, i] = x * pose[0, i] + y * pose[1, i] + z * pose[2, i]
    return points


def _to_kernel_layout(array: np.ndarray, *row_shape: int) -> np.ndarray:
    """Return contiguous float64 rows, so that each kernel is compiled for one signature."""
    return np.ascontiguousarray(array, float).reshape(-1, *row_shape)


@dataclass(frozen=True)
class RadialCamera:
    """A posed SIMPLE_RADIAL camera. The center of the top-left pixel is (0, 0)."""

    focal_length: float  # pixels
    principal_point: np.ndarray  # (2,)
    radial_distortion: float
    cam_from_world: np.ndarray  # (3, 4)

    @property
    def position(self) -> np.ndarray:
        """The projection center in world coordinates."""
        return -self.cam_from_world[:, 3] @ self.cam_from_world[:, :3]

    @property
    def intrinsic_matrix(self) -> np.ndarray:
        cx, cy = self.principal_point
        return np.array([[self.focal_length, 0, cx], [0, self.focal_length, cy], [0, 0, 1]])

    @property
    def _kernel_arguments(self) -> tuple[np.ndarray, float, np.ndarray, float]:
        pose, principal_point = _to_kernel_layout(self.cam_from_world, 4), _to_kernel_layout(self.principal_point)
        return pose, float(self.focal_length), principal_point, float(self.radial_distortion)

    def project(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return pixels (..., 2) and depths (...) of world `points` (..., 3).

        Pixels are NaN behind the camera, and outside the range in which the distortion is monotonic.
        """
        projected = _project_points(_to_kernel_layout(points, 3), *self._kernel_arguments).reshape(points.shape)
        return projected[..., :2], projected[..., 2]

    def unproject(self, pixels: np.ndarray, depth: np.ndarray) -> np.ndarray:
        """Return the world points (..., 3) of `pixels` (..., 2) at `depth` (...)."""
        points = _unproject_pixels(_to_kernel_layout(pixels, 2), _to_kernel_layout(depth), *self._kernel_arguments)
        return points.reshape(*depth.shape, 3)

    def compute_rays(self, pixels: np.ndarray) -> np.ndarray:
        """Return the points (..., 3) at depth 1, in camera coordinates."""
        return replace(self, cam_from_world=np.eye(3, 4)).unproject(pixels, np.ones(pixels.shape[:-1]))


@dataclass(frozen=True)
class DepthView:
    pixels: np.ndarray  # (height, width, 3) uint8
    camera: RadialCamera
    inverse_depth: np.ndarray  # float32, at every `DEPTH_STRIDE`-th pixel; NaN if unknown

    def _reproject(self, points: np.ndarray, other: "DepthView") -> np.ndarray:
        coordinates = (np.fmin(np.fmax(points, -99), 1e4) / DEPTH_STRIDE).astype(np.float32)
        inverse_depth = cv2.remap(  # type: ignore[call-overload]
            self.inverse_depth, coordinates, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
        )
        depth = np.where(is_inside(points, get_size(self.pixels)), 1 / inverse_depth, np.nan)
        return other.camera.project(self.camera.unproject(points, depth))[0]

    def compute_epipolar_segments(self, points: np.ndarray, other: "DepthView") -> list[np.ndarray]:
        """Project `points` into `other` at two depths, close enough that distortion does not curve the segment."""
        depth = np.full(points.shape[:-1], 1 / np.nanmedian(self.inverse_depth[::4, ::4]))
        return [other.camera.project(self.camera.unproject(points, factor * depth))[0] for factor in (0.85, 1.2)]

    def transfer_points(self, points: np.ndarray, other: "DepthView", max_cycle_error: float = 3.0) -> np.ndarray:
        """Map `points` (rows, columns, 2) into `other`; NaN unless they map back within `max_cycle_error` pixels.

        Points that project outside `other` keep their coordinates, because they are known to have no match.
        """
        warped_points = self._reproject(points, other)
        residual = other._reproject(warped_points, self) - points
        is_consistent = residual[..., 0] ** 2 + residual[..., 1] ** 2 < max_cycle_error**2
        is_known = is_consistent | ~is_inside(warped_points, get_size(other.pixels))
        return np.where(is_known[..., None], warped_points, np.nan)


def interpolate_inverse_depth(camera: RadialCamera, points: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Interpolate sparse world `points` over their Delaunay triangles; NaN across gaps and depth discontinuities."""
    pixels, depth = camera.project(points)
    is_projected = np.isfinite(pixels[:, 0])
    pixels, depth = pixels[is_projected], depth[is_projected]
    mesh = Delaunay(pixels, qhull_options="QJ")
    vertices, vertex_depths = pixels[mesh.simplices], depth[mesh.simplices]
    longest_edge = np.linalg.norm(vertices - np.roll(vertices, 1, 1), axis=-1).max(1)
    relative_range = np.ptp(vertex_depths, axis=1) / vertex_depths.min(1)
    max_relative_range = np.minimum(0.01 + 4 * longest_edge / camera.focal_length, 0.25)
    is_valid = (longest_edge < 0.12 * max(size)) & (relative_range < max_relative_range)

    grid = make_pixel_grid(size, DEPTH_STRIDE)
    triangles = mesh.find_simplex(grid)
    to_barycentric = mesh.transform[triangles]
    weights = np.einsum("...ij,...j->...i", to_barycentric[..., :2, :], grid - to_barycentric[..., 2, :])
    inverse_depths = 1 / vertex_depths[triangles]
    interpolated = (weights * inverse_depths[..., :2]).sum(-1) + (1 - weights.sum(-1)) * inverse_depths[..., 2]
    return np.where((triangles >= 0) & is_valid[triangles], interpolated, np.nan).astype(np.float32)


def render_novel_view(view: DepthView, camera: RadialCamera) -> DepthView:
    """Render `view` from `camera`. Disocclusions show stretched background, which `transfer_points` rejects."""
    size = get_size(view.pixels)
    grid = make_pixel_grid(size, DEPTH_STRIDE)
    pixels, depth = camera.project(view.camera.unproject(grid, 1 / view.inverse_depth))
    in_bounds = is_inside(pixels, size, DEPTH_STRIDE)
    x, y = (pixels[in_bounds] / DEPTH_STRIDE).round().astype(int).T
    z_buffer = np.zeros(grid.shape[:2], np.float32)  # inverse depth; 0 if empty
    np.maximum.at(z_buffer, (y, x), (1 / depth[in_bounds]).astype(np.float32))
    z_buffer = cv2.morphologyEx(z_buffer, cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8))  # type: ignore[assignment]
    coverage = (z_buffer > 0).astype(np.float32)
    local_mean = cv2.blur(z_buffer, (31, 31)) / np.maximum(cv2.blur(coverage, (31, 31)), 1e-3)
    hole_values = np.where(local_mean > 1e-3 * z_buffer.max(), local_mean, np.nanmedian(view.inverse_depth))
    inverse_depth = cv2.blur(np.where(coverage > 0, z_buffer, hole_values).astype(np.float32), (3, 3))

    source_points = view.camera.project(camera.unproject(grid, 1 / inverse_depth))[0]
    source_points = np.nan_to_num(source_points, nan=-99).astype(np.float32)
    upsampling = np.diag([DEPTH_STRIDE, DEPTH_STRIDE, 1.0])[:2]
    source_map = cv2.warpAffine(source_points, upsampling, size, borderMode=cv2.BORDER_REPLICATE)
    image = cv2.remap(view.pixels, source_map, None, cv2.INTER_LINEAR, borderValue=BORDER_COLOR)  # type: ignore[call-overload]
    has_source_depth = np.isfinite(sample_nearest(view.inverse_depth, source_points / DEPTH_STRIDE))
    is_valid = is_inside(source_points, size) & has_source_depth
    return DepthView(image, camera, np.where(is_valid, inverse_depth, np.nan).astype(np.float32))
