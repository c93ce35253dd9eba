"""The name of an evaluation's result file: a hash of everything that its rows depend on."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from wamcli.evaluation.datasets import EvaluationPair
from wamcli.evaluation.pose import PosePair
from wamcli.evaluation.protocols import EvaluationProtocol

RESULT_FILE_VERSION = 1
# These templates serialize `EvaluationProtocol.parameters`. They are part of the file format and are never displayed:
# editing one makes the stored results of that protocol unreachable.
_POSE_KEY = (
    "matches go to PoseLib's relative pose at {threshold:g} px. The error is the larger of the rotation's and the"
    " translation direction's (sign ignored); a failure counts as 90 degrees."
)
_HOMOGRAPHY_KEY = (
    "matches go to OpenCV's RANSAC at {threshold:g} px. The error is the mean distance of the first image's four"
    " mapped corners"
)
_KEY_TEMPLATES = {
    "pose": "all returned " + _POSE_KEY,
    "megadepth": "long side {long_side}; the shuffled " + _POSE_KEY,
    "scannet": "{width}x{height}, unpadded; the shuffled " + _POSE_KEY,
    "homography": "all returned " + _HOMOGRAPHY_KEY + ", in original pixels.",
    "hpatches": "short side {short_side}; the {match_count} most confident " + _HOMOGRAPHY_KEY + ", in resized pixels.",
}


def _serialize_pair(pair: EvaluationPair, image_digests: Mapping[Path, str]) -> str:
    ground_truth = [pair.intrinsics, pair.second_from_first] if isinstance(pair, PosePair) else [pair.second_from_first]
    images = [(path.name, image_digests[path]) for path in pair.images]
    return repr((pair.scene, images, [array.tolist() for array in ground_truth]))


def compute_result_file_name(
    protocol: EvaluationProtocol, method_key: str, pairs: Sequence[EvaluationPair], image_digests: Mapping[Path, str]
) -> str:
    """Return a name that changes with the protocol's parameters, the method, the images and the ground truth."""
    protocol_key = _KEY_TEMPLATES[protocol.name].format_map(protocol.parameters)
    digest = hashlib.sha256(repr((RESULT_FILE_VERSION, protocol_key, method_key)).encode())
    for pair in pairs:
        digest.update(_serialize_pair(pair, image_digests).encode())
    return f"{protocol.name}-{digest.hexdigest()[:12]}.jsonl"
