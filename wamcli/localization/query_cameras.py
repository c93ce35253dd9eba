"""The cameras with which PnP is attempted for a query."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from wamcli.colmap.cameras import Camera, get_lens_key, infer_camera, mark_wide_angle_images
from wamcli.colmap.subprocess_runner import SubprocessRunner
from wamcli.io.image_records import ImageRecord
from wamcli.localization.datasets import Query


@dataclass(frozen=True)
class CameraCandidate:
    camera: Camera
    is_calibrated: bool  # If False, the intrinsics are refined with the pose.


class QueryCameras:
    """Proposes cameras from a query's metadata, and from the `cameras` of the map images `records`."""

    def __init__(
        self, records: Sequence[ImageRecord], cameras: Sequence[Camera], colmap_runner: SubprocessRunner
    ) -> None:
        self._colmap_runner, self._inferred_cameras = colmap_runner, dict[Hashable, Camera]()
        self._wide_angle_cameras = {
            get_lens_key(record.metadata): camera
            for record, camera in zip(records, cameras, strict=True)
            if camera.is_wide_angle
        }

    def list_candidates(self, query: Query) -> list[CameraCandidate]:
        """No tag identifies a fisheye, so the camera of a wide-angle map image with equal metadata is tried too."""
        if query.camera:
            return [CameraCandidate(query.camera, is_calibrated=True)]
        if (lens_key := get_lens_key(query.record.metadata)) not in self._inferred_cameras:
            self._inferred_cameras[lens_key] = self._colmap_runner.call(infer_camera, query.record.metadata, None)
        inferred_camera = self._inferred_cameras[lens_key]
        candidates = [CameraCandidate(inferred_camera, is_calibrated=False)]
        map_camera = self._wide_angle_cameras.get(lens_key)
        if map_camera and not inferred_camera.is_wide_angle:
            candidates.insert(0, CameraCandidate(map_camera, is_calibrated=True))
        return candidates

    def mark_record(self, query: Query) -> ImageRecord:
        """Return the record under which `query` is matched, which is marked if its first candidate is wide-angle."""
        return mark_wide_angle_images([query.record], [self.list_candidates(query)[0].camera])[0]
