"""A capture's directory: `images/`, `capture.json` and, if the poses are known, `true-poses.txt`."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from wamcli.colmap.model import SparseModel
from wamcli.io.poses import encode_pose, format_poses, read_poses

Poses = dict[str, np.ndarray]  # (3, 4) cam_from_world by image name


@dataclass(frozen=True)
class Capture:
    source: str
    groups: list[list[str]]  # the image names of each expected model; each group has its own world frame
    poses: Poses = field(default_factory=dict)
    is_pure_rotation: bool = False  # no model is expected
    camera_model: str | None = None  # the value of --camera-model, if a user would have to give it
    constraints: dict[str, Any] = field(default_factory=dict)  # in place of poses; see `find_violated_constraint`

    @property
    def names(self) -> list[str]:
        return [name for group in self.groups for name in group]

    @classmethod
    def read(cls, directory: Path) -> Self:
        capture = cls(**json.loads((directory / "capture.json").read_text()))
        if (path := directory / "true-poses.txt").exists():
            capture.poses.update(read_poses(path, capture.names))
        return capture

    def write(self, directory: Path, image_files: Mapping[str, bytes]) -> None:
        """Replace the capture in `directory`. `image_files` maps names to encoded images."""
        shutil.rmtree(directory / "images", ignore_errors=True)
        (directory / "images").mkdir(parents=True)
        for name, content in image_files.items():
            (directory / "images" / name).write_bytes(content)
        fields = asdict(self)
        if poses := fields.pop("poses"):
            (directory / "true-poses.txt").write_text(format_poses({name: encode_pose(poses[name]) for name in poses}))
        (directory / "capture.json").write_text(json.dumps(fields) + "\n")


def get_model_poses(model: SparseModel) -> Poses:
    return dict(zip(model.names, model.cam_from_world, strict=True))


def encode_jpeg(image: Image.Image, **metadata: Any) -> bytes:
    """`metadata` is Pillow's `exif` or `xmp`."""
    image.save(buffer := BytesIO(), "JPEG", quality=90, **metadata)
    return buffer.getvalue()
