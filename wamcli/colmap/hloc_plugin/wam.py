"""The hloc adapter of `Matcher`, which hloc imports as `hloc.matchers.wam`."""

from typing import Any

import torch
from hloc.utils.base_model import BaseModel

from wamcli.matching.matcher import Matcher


class Wam(BaseModel):
    def _init(self, conf: dict[str, Any]) -> None:
        self.matcher = Matcher(**conf.get("settings", {}))

    def _forward(self, data: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        images = ((data[key][0] * 255).round().clamp(0, 255).byte().permute(1, 2, 0) for key in ("image0", "image1"))
        matches = self.matcher.match(*(image.cpu().numpy() for image in images))
        arrays = {"keypoints0": matches.keypoints0, "keypoints1": matches.keypoints1, "scores": matches.confidence}
        return {key: torch.from_numpy(array[matches.inliers]) for key, array in arrays.items()}
