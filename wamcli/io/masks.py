"""Assigning mask files to the images of a scene."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from posixpath import splitext

from wamcli.errors import InputError
from wamcli.io.discovery import IMAGE_SUFFIXES, find_files
from wamcli.io.outputs import is_file_manager_metadata
from wamcli.io.text import normalize_name

MASK_DIRECTORY_NAMES = ("masks", "mask")


def _compute_lookup_key(name: str) -> str:
    stem, suffix = splitext(normalize_name(name))
    return stem + suffix.lower() if suffix.lower() in IMAGE_SUFFIXES else stem + suffix


def find_adjacent_masks(paths_by_name: Mapping[str, Path]) -> dict[str, Path]:
    """Map each image name `a.jpg` to the file `a.jpg.png` in the same directory, if there is one."""
    png_files = ((name[:-4], path) for name, path in paths_by_name.items() if name.lower().endswith(".png"))
    return {image_name: path for image_name, path in png_files if image_name in paths_by_name}


def _to_word_pattern(text: str) -> str:
    return rf"(?<![^\W_]){re.escape(text)}(?![^\W_])"


def _describe_unmatched_masks(paths: list[Path], image_names: Collection[str]) -> str:
    count_note = f", like {len(paths) - 1:,} other masks" if paths[1:] else ""
    similar_names = [
        name for name in image_names if re.search(_to_word_pattern(Path(name).stem), paths[0].stem, re.IGNORECASE)
    ]
    example_name = max(similar_names, key=len) if similar_names else min(image_names, default="a.jpg")
    return (
        f"{paths[0]}: this mask matches no image{count_note}; the mask of {example_name} is named {example_name}.png or"
        f" {splitext(example_name)[0]}.png, with any image suffix. Rename or remove it"
    )


def assign_masks(mask_directory: Path, image_names: Collection[str]) -> tuple[dict[str, Path], list[str]]:
    """Return the mask of each image that has one, and a message for each skipped file in `mask_directory`.

    The mask of `a.jpg` is `a.jpg.SUFFIX`, or else `a.SUFFIX`. A mask that matches no image raises InputError.
    """
    paths_by_key, skipped = defaultdict[str, list[Path]](list), []
    for path in find_files(mask_directory):
        if path.suffix.lower() in IMAGE_SUFFIXES:
            paths_by_key[_compute_lookup_key(splitext(path.relative_to(mask_directory).as_posix())[0])].append(path)
        elif not is_file_manager_metadata(path):
            skipped.append(f"{path}: is not an image, so it is not used as a mask")
    keys_by_name = {name: (_compute_lookup_key(name), _compute_lookup_key(splitext(name)[0])) for name in image_names}
    if unmatched_keys := paths_by_key.keys() - {key for keys in keys_by_name.values() for key in keys}:
        paths = sorted(path for key in unmatched_keys for path in paths_by_key[key])
        raise InputError(_describe_unmatched_masks(paths, image_names))
    masks = {}
    for name, keys in keys_by_name.items():
        paths = paths_by_key.get(keys[0]) or paths_by_key.get(keys[1], [])
        if len(paths) > 1:
            raise InputError(f"{paths[0]}: this file and {paths[1].name} are both masks of {name}; remove one")
        if paths:
            masks[name] = paths[0]
    shadowed_paths = {path for paths in paths_by_key.values() for path in paths}.difference(masks.values())
    return masks, skipped + [
        f"{path}: a mask with its image's full name takes precedence" for path in sorted(shadowed_paths)
    ]
