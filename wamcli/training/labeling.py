"""Labels every scene of a training directory, and maintains the label files."""

import glob
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path

from wamcli.colmap.subprocess_runner import SubprocessRunner
from wamcli.errors import InputError
from wamcli.io.discovery import find_images
from wamcli.io.files import has_valid_signature
from wamcli.io.outputs import check_output_file
from wamcli.matching.matcher import Matcher
from wamcli.training.labels import SceneLabels, load_labels, save_labels
from wamcli.training.pseudo_labels import LABEL_OPTIONS, compute_scene_labels


def find_scenes(root: Path, subdirectories: Sequence[str]) -> dict[str, list[Path]]:
    """Return the image paths of each directory within `subdirectories`, by scene name.

    The scene name is the directory's path relative to `root`, joined by "+". It starts the label file names.
    """
    paths_by_directory: dict[Path, list[Path]] = {}
    for path in sorted({path for subdirectory in subdirectories for path in find_images(root / subdirectory)}):
        paths_by_directory.setdefault(path.parent, []).append(path)
    if not paths_by_directory:
        raise InputError(f"{root}: contains no images")
    scenes: dict[str, list[Path]] = {}
    for directory, paths in paths_by_directory.items():
        name = "+".join(directory.relative_to(root).parts) or "photos"
        if name in scenes:
            raise InputError(f"{directory}: has the same label file name as {scenes[name][0].parent}; rename one")
        if len(paths) > LABEL_OPTIONS.max_image_count:
            raise InputError(f"{directory}: has {len(paths)} images; the limit is {LABEL_OPTIONS.max_image_count}")
        scenes[name] = paths
    return scenes


def _get_label_path(directory: Path, scene_name: str, model_index: int) -> Path:
    return directory / f"{scene_name}.{model_index}.npz"


def _replace_label_files(
    directory: Path, scene_name: str, model_labels: Sequence[SceneLabels], weights_path: Path | None, overwrite: bool
) -> None:
    for path in directory.glob(f"{glob.escape(scene_name)}.[1-9].npz"):
        if has_valid_signature(path):  # a secondary model of an earlier run
            path.unlink()
    # The file of model 0 marks the scene as complete, so it is written last.
    for model_index, labels in reversed(list(enumerate(model_labels))):
        path = _get_label_path(directory, scene_name, model_index)
        check_output_file(path, [weights_path], overwrite)
        save_labels(path, labels)


def label_scenes(
    root: Path,
    scenes: Mapping[str, Sequence[Path]],
    output_directory: Path,
    matcher: Matcher | None,
    *,
    overwrite: bool,
    verbose: bool,
    report: Callable[[str, int], None],
    update_progress: Callable[[int, int], None],
) -> int:
    """Write the label files of `scenes` into the existing `output_directory`, and return how many scenes have labels.

    If `matcher` is None, RootSIFT is used. Scenes that already have labels are skipped unless `overwrite` is set.
    `report` receives the name and labeled image count of each processed scene. `verbose` shows COLMAP's log.
    """
    labeled_count, weights_path = 0, matcher.weights.path if matcher else None
    for scene_index, (name, image_paths) in enumerate(scenes.items()):
        update_progress(scene_index, len(scenes))
        primary_path = _get_label_path(output_directory, name, 0)
        if primary_path.exists() and not overwrite:
            load_labels(primary_path)  # Raises InputError, so that another program's file does not count as labels.
        else:
            with closing(SubprocessRunner(verbose)) as runner:
                model_labels = compute_scene_labels(root, image_paths, matcher, runner)
            report(name, sum(len(labels.image_names) for labels in model_labels))
            _replace_label_files(output_directory, name, model_labels, weights_path, overwrite)
        labeled_count += primary_path.exists()
    return labeled_count
