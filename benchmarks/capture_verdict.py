"""The scores and the verdict of a capture's models, by the rule in `benchmarks.captures`. Angles are in degrees."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.capture_format import Capture, Poses, get_model_poses
from wamcli.colmap.model import SparseModel, compute_camera_centers
from wamcli.evaluation.metrics import compute_auc
from wamcli.geometry import compute_relative_pose, compute_rotation_error

VERDICTS = RIGHT, HONESTLY_FAILED, SILENTLY_WRONG = "right", "honestly failed", "silently wrong"
MAX_MODEL_ERRORS = (2, 5)  # rotation and direction
MAX_IMAGE_ERRORS = (10, 30)
MIN_REGISTERED_FRACTION = 0.9
MIN_BASELINE_FRACTION = 0.02  # of the median baseline of the group
MAX_FORWARD_ANGLE = 45
MAX_FOCAL_LENGTH_ERROR = 0.1  # relative

PairErrors = dict[tuple[str, str], tuple[float, float]]  # rotation and direction; NaN for a negligible baseline


def compute_vector_angle(first: np.ndarray, second: np.ndarray) -> float:
    """Return the angle between two vectors, from 0 to 180; 90 if one is zero."""
    norm_product = np.linalg.norm(first) * np.linalg.norm(second)
    return float(np.degrees(np.arccos(np.clip(first @ second / norm_product, -1, 1)))) if norm_product else 90.0


def compute_pair_errors(poses: Poses, capture: Capture) -> PairErrors:
    """Return the errors of each pair of `poses` that lies within one group and has true poses."""
    errors = {}
    for group in capture.groups if capture.poses and not capture.is_pure_rotation else []:
        truths = {
            pair: compute_relative_pose(*map(capture.poses.get, pair)) for pair in itertools.combinations(group, 2)
        }
        min_baseline = MIN_BASELINE_FRACTION * np.median([np.linalg.norm(truth[:, 3]) for truth in truths.values()])
        for pair, truth in truths.items():
            if poses.keys() >= set(pair):
                estimate = compute_relative_pose(*map(poses.get, pair))
                has_baseline = np.linalg.norm(truth[:, 3]) > min_baseline
                direction_error = compute_vector_angle(estimate[:, 3], truth[:, 3]) if has_baseline else np.nan
                errors[pair] = compute_rotation_error(estimate, truth), direction_error
    return errors


def compute_median_errors(errors: PairErrors, name: str | None = None) -> list[float | None]:
    """Return the median rotation and direction errors of the pairs that contain `name`, or else of all pairs."""
    rows = np.reshape([row for pair, row in errors.items() if name is None or name in pair], (-1, 2))
    return [float(np.nanmedian(column)) if np.isfinite(column).any() else None for column in rows.T]


def find_violated_constraint(model: SparseModel, constraints: dict[str, Any]) -> str | None:
    """Return the first key of `constraints` that `model` violates. Steps are between images adjacent in the model."""
    steps = list(itertools.starmap(compute_relative_pose, itertools.pairwise(model.cam_from_world)))
    checks = {
        "camera_model": lambda expected: all(camera.model == expected for camera in model.cameras),
        "focal_length": lambda expected: all(
            abs(camera.params[0] / expected - 1) <= MAX_FOCAL_LENGTH_ERROR for camera in model.cameras
        ),
        "moves_forward": lambda _: all(
            compute_vector_angle(compute_camera_centers(step), np.eye(3)[2]) <= MAX_FORWARD_ANGLE for step in steps
        ),
        # A step over unregistered images is a sum of turns.
        "turn_degrees": lambda turns: all(
            min(
                abs(compute_rotation_error(step, np.eye(3, 4)) - sum(counts * np.array(turns)))
                for counts in itertools.product(range(6), repeat=len(turns))
                if any(counts)
            )
            <= MAX_MODEL_ERRORS[0]
            for step in steps
        ),
    }
    return next((key for key, expected in constraints.items() if not checks[key](expected)), None)


def find_defect(model: SparseModel, errors: PairErrors, capture: Capture) -> str | None:
    """Return why `model` is wrong, or None if it is not."""
    if capture.is_pure_rotation:
        return "a model of a pure rotation"
    if sum(not set(group).isdisjoint(model.names) for group in capture.groups) > 1:
        return "a model joins different groups"
    for name in [None, *model.names]:
        limits = MAX_IMAGE_ERRORS if name else MAX_MODEL_ERRORS
        for kind, median, limit in zip(
            ["rotation", "direction"], compute_median_errors(errors, name), limits, strict=True
        ):
            if median is not None and median > limit:
                return f"the median {kind} error of {name or 'a model'} is {median:.1f} degrees"
    key = find_violated_constraint(model, capture.constraints)
    return key and f"a model violates the constraint {key}"


def score_models(capture: Capture, exit_code: int, models: Sequence[SparseModel]) -> dict[str, Any]:
    """Return the verdict and the scores of a run. Its `models` count only if `exit_code` is 0."""
    models = sorted(models, key=lambda model: len(model.names)) if exit_code == 0 else []
    model_errors = [compute_pair_errors(get_model_poses(model), capture) for model in models]
    defects = [find_defect(model, errors, capture) for model, errors in zip(models, model_errors, strict=True)]
    defect = next(filter(None, reversed(defects)), None)
    counts = [max((len({*group} & {*model.names}) for model in models), default=0) for group in capture.groups]
    is_complete = all(
        n / len(group) >= MIN_REGISTERED_FRACTION for n, group in zip(counts, capture.groups, strict=True)
    )
    is_right = exit_code == 1 if capture.is_pure_rotation else is_complete
    errors = {pair: row for errors in model_errors for pair, row in errors.items()}  # the largest model's, if in two
    pose_errors = [np.nanmax(errors.get(pair, np.inf)) for pair in compute_pair_errors(capture.poses, capture)]
    return {
        "verdict": SILENTLY_WRONG if defect else RIGHT if is_right else HONESTLY_FAILED,
        "defect": defect,
        "exit_code": exit_code,
        "images": len(capture.names),
        "registered": sum(counts),
        "model_sizes": [len(model.names) for model in reversed(models)],
        **dict(zip(["rotation_error", "direction_error"], compute_median_errors(errors), strict=True)),
        "auc5": compute_auc(pose_errors, 5) if pose_errors else None,
    }
