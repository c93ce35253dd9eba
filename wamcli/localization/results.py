"""The result files of `wam localize`, which accumulate by query name for as long as the model is the same."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from wamcli.io.outputs import WORK_DIRECTORY_NAME, ManagedFiles, check_output_file, move_to_stale_directory
from wamcli.io.poses import encode_pose, format_poses
from wamcli.localization.metrics import compute_localization_errors
from wamcli.localization.query_localizer import Localization

ResultRow = dict[str, Any]  # a line of queries.jsonl
POSES_NAME, ROWS_NAME, SUMMARY_NAME = "poses.txt", "queries.jsonl", "summary.json"
SUBMISSION_NAMES = {"1.0": "Aachen_eval_wam.txt", "1.1": "Aachen_v1_1_eval_wam.txt"}  # by Aachen's version


def make_result_row(result: Localization, true_pose: np.ndarray | None, model_id: str, image_digest: str) -> ResultRow:
    pose, camera = result.cam_from_world, result.camera
    return {
        "name": result.name,
        "status": "localized" if result.localized else "failed",
        "failure": result.failure,
        "inliers": result.inliers,
        "centre": None if result.centre is None else result.centre.tolist(),
        "pose": None if pose is None else encode_pose(pose),
        "camera": camera and {"model": camera.model, "size": camera.size, "params": camera.params},
        "retrieved": result.retrieved,
        "errors": None if pose is None or true_pose is None else compute_localization_errors(pose, true_pose),
        "model_id": model_id,
        "image_digest": image_digest,
    }


def _get_image_key(row: ResultRow) -> tuple[str, str | None]:
    return PurePosixPath(row["name"]).name, row.get("image_digest")


def merge_rows(stored_rows: Sequence[ResultRow], new_rows: Sequence[ResultRow]) -> list[ResultRow]:
    """A new row replaces the stored one with its name, or of the same file listed under another directory."""
    names, image_keys = {row["name"] for row in new_rows}, set(map(_get_image_key, new_rows))
    kept_rows = (row for row in stored_rows if row["name"] in names or _get_image_key(row) not in image_keys)
    return list({row["name"]: row for row in (*kept_rows, *new_rows)}.values())


class ResultFiles:
    """The files in `directory`. With an `aachen_version`, they include that benchmark's submission file."""

    def __init__(self, directory: Path, aachen_version: str | None) -> None:
        self._directory, self._files = directory, ManagedFiles(directory, directory / WORK_DIRECTORY_NAME)
        self._pose_names = [POSES_NAME, *([SUBMISSION_NAMES[aachen_version]] if aachen_version else [])]

    def check_replaceable(self, input_paths: Iterable[Path | None], overwrite: bool) -> None:
        for name in (*self._pose_names, ROWS_NAME, SUMMARY_NAME):
            check_output_file(self._directory / name, input_paths, overwrite, self._files.is_unmodified)

    def _read_rows(self, model_id: str, default_model_id: str | None) -> list[ResultRow]:
        """Return the stored rows if all are of this model. Those without a model id have `default_model_id`."""
        path = self._directory / ROWS_NAME
        lines = path.read_bytes().splitlines() if self._files.is_unmodified(path) else []
        rows = [{"model_id": default_model_id} | json.loads(line) for line in lines]
        return rows if all(row["model_id"] == model_id for row in rows) else []

    def write(
        self,
        rows: Sequence[ResultRow],
        summary: Mapping[str, object],
        default_model_id: str | None,
        input_paths: Iterable[Path | None],
    ) -> tuple[list[ResultRow], list[str]]:
        """Add `rows`, which are of one model. Return all rows, and warnings. The caller holds the lock."""
        stored_rows, warnings = self._read_rows(rows[0]["model_id"], default_model_id), []
        # Without stored rows, earlier poses are in the frame of another model, or of an unknown one.
        stale_names = {POSES_NAME, ROWS_NAME, SUMMARY_NAME, *SUBMISSION_NAMES.values()}
        if stored_rows:
            stale_names = set(SUBMISSION_NAMES.values()).difference(self._pose_names)
        inputs = {path.resolve() for path in input_paths if path}
        paths = [self._directory / name for name in sorted(stale_names)]
        if names := [path.name for path in paths if self._files.is_unmodified(path) and path.resolve() not in inputs]:
            destination = move_to_stale_directory(self._directory, names)
            warnings.append(
                f"{', '.join(names)}: from an earlier run that this one cannot extend; now in {destination}"
            )
        all_rows = merge_rows(stored_rows, rows)
        poses = format_poses({row["name"]: row["pose"] for row in all_rows})
        # The rows are written first, because the pose files can be regenerated from them.
        texts = {ROWS_NAME: "".join(json.dumps(row) + "\n" for row in all_rows)}
        self._files.write(texts | dict.fromkeys(self._pose_names, poses) | {SUMMARY_NAME: json.dumps(summary) + "\n"})
        return all_rows, warnings
