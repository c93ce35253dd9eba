"""Classifying the files of a scene directory as images, masks or skipped files."""

from dataclasses import dataclass
from pathlib import Path

from wamcli.errors import InputError
from wamcli.io.discovery import describe_unread_files, find_files, is_input_image
from wamcli.io.masks import MASK_DIRECTORY_NAMES, assign_masks, find_adjacent_masks
from wamcli.io.outputs import MANIFEST_NAME


@dataclass(frozen=True)
class SceneListing:
    images: dict[str, Path]  # keyed by the path relative to the image directory
    masks: dict[str, Path]  # keyed by the image name
    skipped: list[str]  # one message per skipped file or directory, with the reason


def find_image_directory(scene_directory: Path) -> Path:
    return scene_directory / "images" if (scene_directory / "images").is_dir() else scene_directory


def _is_dense_workspace(directory: Path) -> bool:
    """Return whether COLMAP's undistorter wrote `directory`, whose `images/` are copies of the scene's."""
    has_layout = (directory / "stereo").is_dir() or any(directory.glob("sparse/cameras.*"))
    return (directory / "images").is_dir() and (has_layout or "dense" in directory.parts[-2:])


def list_default_mask_directories(scene_directory: Path, image_directory: Path) -> list[Path]:
    candidates = (parent / name for parent in (scene_directory, image_directory) for name in MASK_DIRECTORY_NAMES)
    return [path for path in dict.fromkeys(candidates) if path.is_dir()]


def list_scene(scene_directory: Path, image_directory: Path, mask_directory: Path | None = None) -> SceneListing:
    """List the images in `image_directory`, without masks and outputs. `mask_directory` overrides the default ones."""
    mask_directories = [
        *filter(None, [mask_directory]),
        *list_default_mask_directories(scene_directory, image_directory),
    ]
    resolved_mask_directories = [path.resolve() for path in mask_directories]
    skipped = [
        f"{path}: masks are read from {mask_directories[0]} only"
        for path in mask_directories
        if path.resolve() != resolved_mask_directories[0]
    ]

    def should_enter(directory: Path) -> bool:
        if directory.resolve() in resolved_mask_directories or (directory / MANIFEST_NAME).exists():
            return False
        if is_workspace := _is_dense_workspace(directory):
            skipped.append(f"{directory}: is a COLMAP dense workspace, with copies of the images")
        return not is_workspace

    paths = find_files(image_directory, should_enter)
    images = {path.relative_to(image_directory).as_posix(): path for path in paths if is_input_image(path)}
    masks = find_adjacent_masks(images)
    mask_paths = set(masks.values())
    images = {name: path for name, path in images.items() if path not in mask_paths}
    if mask_directories and resolved_mask_directories[0] != image_directory.resolve():
        assigned_masks, skipped_masks = assign_masks(mask_directories[0], images)
        skipped += skipped_masks + [
            f"{masks[name]}: {assigned_masks[name]} takes precedence" for name in masks if name in assigned_masks
        ]
        masks |= assigned_masks
    if mask_directory and not masks:
        raise InputError(f"{mask_directory}: contains no masks; the mask of a.jpg is named a.jpg.png or a.png")
    return SceneListing(images, masks, skipped + describe_unread_files(paths))


def describe_top_level_images(scene_directory: Path) -> list[str]:
    """Return a message for each image directly in `scene_directory` that is skipped because `images/` exists."""
    if find_image_directory(scene_directory) == scene_directory:
        return []
    paths = filter(is_input_image, find_files(scene_directory, lambda _: False))
    return [f"{path}: only {scene_directory / 'images'} is read; move it there to use it" for path in paths]
