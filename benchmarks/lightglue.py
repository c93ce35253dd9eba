"""Score ALIKED + LightGlue by the protocols of `wam eval pose` and `wam eval homography`.

    python -m benchmarks.lightglue pose|homography|compare DIR WEIGHTS_DIR [PAIR_STRIDE]

`compare` times and scores both it and `balanced`, alternating on each pair of a pose dataset. The script needs kornia,
and a directory with the published `aliked-n16.pth` and `aliked_lightglue.pth`.
"""

import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import torch
from kornia.feature import ALIKED, LightGlue

from wamcli import Matcher
from wamcli.devices import select_device
from wamcli.evaluation.datasets import EvaluationPair
from wamcli.evaluation.homography import read_homography_set
from wamcli.evaluation.methods import ImageInputs, MatchingMethod, WamMethod
from wamcli.evaluation.pose import read_pose_set
from wamcli.evaluation.protocols import EvaluationProtocol, make_homography_protocol, make_pose_protocol
from wamcli.evaluation.runner import EvaluationResult, run_evaluation
from wamcli.geometry import get_size, make_resize_transform
from wamcli.io.images import read_image
from wamcli.matching.correspondences import Correspondences

LONG_SIDE, MAX_KEYPOINTS, LAYER_COUNT = 1024, 2048, 9  # LightGlue's defaults


class AlikedLightGlue(MatchingMethod):
    label = cache_key = "ALIKED + LightGlue"

    def __init__(self, weights_directory: Path) -> None:
        self.aliked = ALIKED(max_num_keypoints=MAX_KEYPOINTS).eval()
        self.lightglue = LightGlue(None, input_dim=128).eval()
        self.aliked.load_state_dict(torch.load(weights_directory / "aliked-n16.pth", "cpu"))
        tensors = torch.load(weights_directory / "aliked_lightglue.pth", "cpu")
        for module_name in ("self_attn", "cross_attn"):
            for layer_index in range(LAYER_COUNT):
                old_prefix, new_prefix = f"{module_name}.{layer_index}", f"transformers.{layer_index}.{module_name}"
                tensors = {name.replace(old_prefix, new_prefix): tensor for name, tensor in tensors.items()}
        self.lightglue.load_state_dict(self.lightglue.state_dict() | tensors)
        self.device = select_device("auto")
        self.aliked.to(self.device)
        self.lightglue.to(self.device)

    def _extract_features(self, pixels: np.ndarray) -> tuple[dict[str, torch.Tensor], np.ndarray]:
        """Return LightGlue's input for one image, and the 3x3 transform from its keypoints to `pixels`."""
        scale = LONG_SIDE / max(get_size(pixels))
        width, height = (round(scale * side) for side in get_size(pixels))
        resized = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)
        [detection] = self.aliked(torch.from_numpy(resized).to(self.device).permute(2, 0, 1)[None] / 255)
        features = {
            "keypoints": detection.keypoints[None],
            "descriptors": detection.descriptors[None],
            "image_size": torch.tensor([[width, height]], device=self.device),
        }
        return features, make_resize_transform((width, height), get_size(pixels))

    @torch.inference_mode()
    def match(self, images: ImageInputs) -> Correspondences:
        (features0, transform0), (features1, transform1) = (
            self._extract_features(read_image(image).pixels) for image in images
        )
        indices0, indices1 = self.lightglue({"image0": features0, "image1": features1})["matches"][0].T
        points0 = features0["keypoints"][0, indices0].cpu().numpy()
        points1 = features1["keypoints"][0, indices1].cpu().numpy()
        return Correspondences.from_points(points0, points1, np.ones(len(points0))).transform(transform0, transform1)


def run_interleaved(
    protocol: EvaluationProtocol, methods: Sequence[MatchingMethod], pairs: Sequence[EvaluationPair]
) -> list[EvaluationResult]:
    """Alternate the methods on each pair, so that changes in system load affect all. The first round is a warm-up."""
    _, *rounds = ([run_evaluation(protocol, method, [pair]) for method in methods] for pair in [pairs[0], *pairs])
    return [replace(results[0], rows=[result.rows[0] for result in results]) for results in zip(*rounds, strict=True)]


def main(mode: str, directory: str, weights_directory: str, pair_stride: str = "1") -> None:
    if mode not in ("pose", "homography", "compare"):
        sys.exit(__doc__)
    is_homography = mode == "homography"
    protocol = make_homography_protocol(3) if is_homography else make_pose_protocol(1)
    pairs = (read_homography_set if is_homography else read_pose_set)(Path(directory))[:: int(pair_stride)]
    baseline = AlikedLightGlue(Path(weights_directory))
    if mode == "compare":
        results = run_interleaved(protocol, [baseline, WamMethod(Matcher())], pairs)
    else:
        results = [run_evaluation(protocol, baseline, pairs)]
    for result in results:
        report = {"matcher": result.method_label, **result.summarize(), "seconds_per_pair": result.seconds_per_pair}
        print(json.dumps(report | {"scenes": result.summarize_scenes(), "errors": result.rows}))


if __name__ == "__main__":
    main(*sys.argv[1:])
