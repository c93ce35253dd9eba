"""The public localizer."""

import os
import warnings
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Self

from wamcli.colmap.cameras import Camera, check_camera, check_camera_size
from wamcli.colmap.subprocess_runner import SubprocessRunner
from wamcli.io.image_records import read_image_record
from wamcli.localization.datasets import Query, load_reference_model
from wamcli.localization.map_building import load_or_build_map
from wamcli.localization.query_localizer import Localization, QueryLocalizer
from wamcli.matching.matcher import Matcher
from wamcli.matching.options import FilterName, PresetName
from wamcli.sfm.pair_selection import PairSelection
from wamcli.sfm.resources import open_resources

PathLike = str | os.PathLike[str]


class Localizer:
    """Localizes images in a COLMAP model. The map is built on first use, and stored in the directory `output`.

    `scene` is as for `wam localize`; `model`, `images` and `masks` are needed only if they are not in it. The other
    arguments are those of `Matcher`. `output` is locked until `close` is called, or the `with` block ends.
    """

    def __init__(
        self,
        scene: PathLike,
        output: PathLike | None = None,
        *,
        model: PathLike | None = None,
        images: PathLike | None = None,
        masks: PathLike | None = None,
        weights: PathLike | None = None,
        preset: PresetName = "balanced",
        size: int | None = None,
        filter: FilterName | None = None,
        device: str = "auto",
    ) -> None:
        with ExitStack() as stack:
            self._colmap_runner = stack.enter_context(closing(SubprocessRunner()))
            optional_paths = (Path(path) if path else None for path in (model, images, masks))
            reference = load_reference_model(Path(scene), self._colmap_runner, *optional_paths)
            for warning in reference.warnings:
                warnings.warn(warning, stacklevel=2)
            matcher = Matcher(weights, preset, size, filter, device)
            output_directory = Path(output or Path(scene, "localization"))
            store, image_cache, executor = stack.enter_context(open_resources(matcher, output_directory))
            point_map = load_or_build_map(reference, PairSelection(), store, image_cache, executor, self._colmap_runner)
            self._query_localizer = QueryLocalizer(point_map, store, image_cache, executor, self._colmap_runner)
            self._exit_stack = stack.pop_all()

    def localize(self, photo: PathLike, camera: Camera | None = None) -> Localization:
        """Without a `camera`, the intrinsics come from EXIF or are estimated, and are refined with the pose."""
        self._colmap_runner.check_not_forked()
        record = read_image_record(Path(photo).name, Path(photo))
        if camera:
            self._colmap_runner.call(check_camera, camera, "camera")
            check_camera_size(camera, record)
        return self._query_localizer.localize(Query(record, camera))

    def close(self) -> None:
        self._exit_stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception_info: object) -> None:
        self.close()
