"""Rendered captures, with exact poses. Lengths are in meters, and the ground is the plane y = 0."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pycolmap
from PIL import Image

from benchmarks.capture_format import Capture, encode_jpeg
from benchmarks.capture_renderer import Face, make_pose, render_images

TEXTURE_SIDE = 512
GPANO_XMP = (
    b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    b'<rdf:Description xmlns:GPano="http://ns.google.com/photos/1.0/panorama/" GPano:ProjectionType="equirectangular"/>'
    b"</rdf:RDF></x:xmpmeta>"
)


@dataclass(frozen=True)
class Group:
    """The arguments of `render_images` for the images of one expected model."""

    camera: pycolmap.Camera
    poses: list[np.ndarray]
    faces: list[Face]
    fixed_faces: Sequence[Face] = ()


class SceneBuilder:
    """Makes faces, each with a texture that no other has."""

    def __init__(self, texture_directory: Path, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.wall_textures = self.read_textures(texture_directory, ["cmp_facades", "archstyles", "labelmefacade"])
        self.ground_textures = self.read_textures(texture_directory, ["bsds500", "coco", "sunhays80"])

    def read_textures(self, directory: Path, subdirectories: list[str]) -> Iterator[np.ndarray]:
        paths = sorted(path for name in subdirectories for path in (directory / name).iterdir())
        for index in self.rng.permutation(len(paths)):
            yield np.asarray(Image.open(paths[index]).convert("RGB").resize((TEXTURE_SIDE, TEXTURE_SIDE)))

    def make_wall(self, left: float, top: float, z: float, width: float, height: float) -> Face:
        return Face([[left, top, z], [width, 0, 0], [0, height, 0]], next(self.wall_textures))

    def make_floor(self, x: float, y: float, z: float, width: float, depth: float) -> Face:
        """(`x`, `y`, `z`) is the center."""
        return Face([[x - width / 2, y, z + depth / 2], [width, 0, 0], [0, 0, -depth]], next(self.ground_textures))

    def make_ground(self, xs: range, zs: range) -> list[Face]:
        return [self.make_floor(x, 0, z, xs.step, zs.step) for x, z in itertools.product(xs, zs)]

    def make_box(self, x: float, z: float, width: float, depth: float, height: float, yaw: float = 0) -> list[Face]:
        """Return the walls and the top of a box that stands on the ground, centered at (`x`, `z`)."""
        sides = enumerate([(width, depth), (depth, width)] * 2)
        faces = [
            self.make_wall(-length / 2, -height, -thickness / 2, length, height).transform(make_pose([0, 0, 0], 90 * i))
            for i, (length, thickness) in sides
        ]
        world_from_box = np.c_[make_pose([0, 0, 0], -yaw)[:, :3], [x, 0, z]]
        return [face.transform(world_from_box) for face in [*faces, self.make_floor(0, -height, 0, width, depth)]]

    def make_buildings(self, centers: Sequence[tuple[float, float]]) -> list[Face]:
        return [face for x, z in centers for face in self.make_box(x, z, *self.rng.uniform([7, 7, 7], [10, 10, 12]))]

    def make_street(self) -> list[Face]:
        """A street along x = 0, which turns right at z = 30."""
        left = [(-11, z) for z in range(0, 41, 10)] + [(x, 41) for x in range(0, 51, 10)]
        right = [(11, z) for z in (-1, 9, 19)] + [(x, 19) for x in (21, 31, 41)]
        buildings = self.make_buildings([*left, *right, (52, 30)])
        return buildings + self.make_ground(range(-5, 50, 10), range(-5, 40, 10))

    def make_courtyard(self) -> list[Face]:
        centers = [(x, z) for x, z in itertools.product((-15, -5, 5, 15), repeat=2) if abs(x) + abs(z) == 20]
        boxes = self.make_box(-4, 5, 2, 2, 2.5, 30) + self.make_box(5, 4, 2, 2, 2, 60)
        return self.make_buildings(centers) + boxes + self.make_ground(range(-12, 13, 8), range(-12, 13, 8))

    def make_shaken_pose(self, center: Sequence[float], yaw: float, pitch: float, sigma: float) -> np.ndarray:
        """Add noise of `sigma` degrees to the angles, and 2 * `sigma` centimeters to `center`."""
        return make_pose(self.rng.normal(center, sigma / 50), *self.rng.normal([yaw, pitch, 0], sigma))


def make_camera(focal_length: float, distortion: float = 0, height: int = 480) -> pycolmap.Camera:
    params = [focal_length, 320, height / 2, distortion]
    return pycolmap.Camera(model="SIMPLE_RADIAL", width=640, height=height, params=params)


def make_drive(builder: SceneBuilder, has_dashboard: bool = False) -> list[Group]:
    """40 frames, with a right turn of 8 m radius. With the dashboard, the car stops for frames 12 to 16."""
    faces, poses = builder.make_street(), []
    for distance in 4 + np.arange(36 if has_dashboard else 40):
        angle = np.clip((distance - 22) / 8, 0, np.pi / 2)
        x, z = 8 - 8 * np.cos(angle) + max(0, distance - 22 - 4 * np.pi), min(distance, 22) + 8 * np.sin(angle)
        poses.append(builder.make_shaken_pose([x, -1.5, z], np.degrees(angle), 0, 0.2))
    if not has_dashboard:
        return [Group(make_camera(420, -0.03, 360), poses, faces)]
    dashboard = [builder.make_wall(x, top, 1, 0.54, 0.3) for x, top in [(-0.81, 0.22), (-0.27, 0.28), (0.27, 0.26)]]
    return [Group(make_camera(420, -0.03, 360), poses[:12] + [poses[12]] * 4 + poses[12:], faces, dashboard)]


def make_walk(builder: SceneBuilder) -> list[Group]:
    poses = [builder.make_shaken_pose([0, -1.6, 4 + 1.2 * index], 0, 3, 1) for index in range(12)]
    return [Group(make_camera(520), poses, builder.make_street())]


def make_turntable(builder: SceneBuilder) -> list[Group]:
    faces = builder.make_box(0, 0, 1, 0.8, 1.5) + builder.make_box(0.2, 0.1, 1.3, 1.1, 0.6, 35)
    poses = [np.c_[make_pose([0, 0, 0], yaw, -20)[:, :3], [0, 0.6, 3.8]] for yaw in range(0, 360, 10)]
    background = [builder.make_wall(x, -3, 7, 4, 6) for x in (-4, 0)]
    return [Group(make_camera(650), poses, faces, background)]


def make_tripod_pan(builder: SceneBuilder) -> list[Group]:
    poses = [make_pose([0, -1.6, 0], 14 * index, 6) for index in range(8)]
    return [Group(make_camera(480, -0.12), poses, builder.make_courtyard())]


def make_slider(builder: SceneBuilder) -> list[Group]:
    """The camera does not rotate, so the skyline, which fills half of the image, has the same pixels throughout."""
    faces = builder.make_ground(range(-10, 11, 5), range(2, 13, 5))
    for x, z in [(-3.5, 8), (-1, 6), (1.2, 9), (3.2, 6.5)]:
        faces += builder.make_box(x, z, 1.4, 1.4, builder.rng.uniform(1.2, 1.9), builder.rng.uniform(0, 90))
    faces += [builder.make_wall(x * 1e6, -4e6, 1e7, 4e6, 6e6) for x in (-8, -4, 0, 4)]
    return [Group(make_camera(520), [make_pose([x, -1.7, 0]) for x in np.linspace(-1, 1, 10)], faces)]


def make_nadir_flight(builder: SceneBuilder) -> list[Group]:
    """3 strips of 5 images, in alternating directions, 60 m above a relief of at most 4 m."""
    faces = builder.make_ground(range(-60, 61, 30), range(-45, 46, 30))
    for x, z in itertools.product((-36, -12, 12, 36), (-30, -10, 10, 30)):
        faces += builder.make_box(*builder.rng.uniform([x - 5, z - 3, 8, 8, 1, 0], [x + 5, z + 3, 13, 13, 4, 90]))
    poses = [
        builder.make_shaken_pose([22 * strip, -60, 12 * step * (-1) ** strip], 180 * strip, -90, 1)
        for strip, step in itertools.product((-1, 0, 1), range(-2, 3))
    ]
    return [Group(make_camera(520), poses, faces)]


def make_panoramas(builder: SceneBuilder) -> list[Group]:
    camera = pycolmap.Camera(model="EQUIRECTANGULAR", width=1024, height=512, params=[1024, 512])
    poses = [builder.make_shaken_pose([i - 3.5, -1.8, 2 * np.sin(i) - 1], 50 * i, 0, 2) for i in range(8)]
    return [Group(camera, poses, builder.make_courtyard())]


def make_fisheye_walk(builder: SceneBuilder) -> list[Group]:
    params = [640 / np.pi, 640 / np.pi, 320, 320, 0, 0, 0, 0]
    camera = pycolmap.Camera(model="OPENCV_FISHEYE", width=640, height=640, params=params)
    poses = [builder.make_shaken_pose([0.9 * i - 3, -1.6, np.sin(i) + 1], 10 * i - 35, 5, 2) for i in range(8)]
    return [Group(camera, poses, builder.make_courtyard())]


def make_shared_portal(builder: SceneBuilder) -> list[Group]:
    """Two buildings with one identical portal, and different walls and ground."""
    portal, groups = builder.make_box(0, 11.5, 4.5, 2, 5), []
    for offset in (0, 0.7):
        buildings = builder.make_buildings([(x, 17) for x in (-16, -8, 0, 8, 16)])
        faces = portal + buildings + builder.make_ground(range(-12, 13, 8), range(2, 11, 8))
        xs = np.linspace(-5, 5, 6) + offset
        groups.append(
            Group(make_camera(560), [builder.make_shaken_pose([x, -1.6, -offset], -4 * x, 8, 1) for x in xs], faces)
        )
    return groups


SCENES: dict[str, Callable[[SceneBuilder], list[Group]]] = {
    "drive": make_drive,
    "drive-dashboard": partial(make_drive, has_dashboard=True),
    "walk": make_walk,
    "turntable": make_turntable,
    "tripod": make_tripod_pan,
    "slider": make_slider,
    "nadir": make_nadir_flight,
    "panorama": make_panoramas,
    "fisheye": make_fisheye_walk,
    "shared-portal": make_shared_portal,
}


def write_synthetic_captures(texture_directory: Path, output_directory: Path) -> None:
    for seed, (scene_name, make_scene) in enumerate(SCENES.items()):
        groups, poses, image_files = [], {}, {}
        for group in make_scene(SceneBuilder(texture_directory, seed)):
            groups.append([f"{len(poses) + index:03}.jpg" for index in range(len(group.poses))])
            poses |= zip(groups[-1], group.poses, strict=True)
            metadata = {"xmp": GPANO_XMP} if group.camera.model.name == "EQUIRECTANGULAR" else {}
            images = render_images(group.camera, group.poses, group.faces, group.fixed_faces)
            for name, image in zip(groups[-1], images, strict=True):
                image_files[name] = encode_jpeg(Image.fromarray(image), **metadata)
        source = f"rendered with {group.camera.model.name} {group.camera.params_to_string()}"
        capture = Capture(
            source, groups, poses, scene_name == "tripod", "OPENCV_FISHEYE" if scene_name == "fisheye" else None
        )
        capture.write(output_directory / f"rendered-{scene_name}", image_files)
