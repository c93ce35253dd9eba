"""Normalizing manually edited text models to the strict syntax that COLMAP's parser requires."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from wamcli.colmap.cameras import parse_camera
from wamcli.errors import InputError
from wamcli.io.poses import decode_pose
from wamcli.io.text import parse_numbers, read_data_lines

_POSE_FIELD_COUNT = 10


def _read_cameras(path: Path) -> dict[str, str]:
    lines_by_id: dict[str, str] = {}
    for location, line in read_data_lines(path):
        camera_id, *fields = line.split()
        if not camera_id.isdecimal() or not fields or camera_id in lines_by_id:
            raise InputError(f"{location}: expected CAMERA_ID MODEL WIDTH HEIGHT PARAMS..., with a unique CAMERA_ID")
        camera = parse_camera(fields, location)
        lines_by_id[camera_id] = " ".join(map(str, [camera_id, camera.model, *camera.size, *camera.params]))
    return lines_by_id


def _read_images(path: Path, camera_ids: Collection[str], names_by_id: dict[int, str]) -> Iterator[str]:
    """Yield two lines for each image: its pose, and its 2D points, which the file may omit. Fills `names_by_id`."""
    follows_pose = False
    for location, line in read_data_lines(path):
        fields = line.split()
        if follows_pose and not len(fields) % 3 and fields[-1].lstrip("-").isdecimal():
            follows_pose = False
            yield " ".join(fields)
            continue
        fields = line.split(None, _POSE_FIELD_COUNT - 1)
        if len(fields) < _POSE_FIELD_COUNT or not fields[0].isdecimal() or int(fields[0]) in names_by_id:
            raise InputError(
                f"{location}: expected IMAGE_ID QW QX QY QZ TX TY TZ CAMERA_ID NAME, with a unique IMAGE_ID"
            )
        decode_pose(parse_numbers(fields[1:8], location), location)  # Validates the quaternion.
        if fields[8] not in camera_ids:
            raise InputError(f"{location}: camera {fields[8]} is not in cameras.txt")
        if follows_pose:
            yield ""
        follows_pose = True
        names_by_id[int(fields[0])] = fields[-1]
        yield " ".join([*fields[:-1], fields[0]])
    if follows_pose:
        yield ""


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(line + "\n" for line in lines)


def normalize_text_model(model_directory: Path, output_directory: Path) -> dict[int, str]:
    """Write the text model in `model_directory` to `output_directory`. A missing points3D.txt means no points.

    Return the image names by id. They are not written, as COLMAP 4.2 truncates a name at its first space.
    """
    cameras, names_by_id = _read_cameras(model_directory / "cameras.txt"), dict[int, str]()
    _write_lines(output_directory / "cameras.txt", cameras.values())
    _write_lines(output_directory / "images.txt", _read_images(model_directory / "images.txt", cameras, names_by_id))
    (output_directory / "points3D.txt").touch()
    for path in filter(Path.is_file, (model_directory / f"{name}.txt" for name in ("points3D", "rigs", "frames"))):
        _write_lines(output_directory / path.name, (" ".join(line.split()) for _, line in read_data_lines(path)))
    return names_by_id
