"""Baseline matchers for `wam bench`. The learned ones need kornia, which is not a dependency."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from wamcli.evaluation.methods import SiftMethod
from wamcli.matching.reference import resize_for_reference

BaselineRunner = Callable[[], object]  # Matches one fixed pair.
_LOFTR_CELL_SIZE = 8.0  # px
_LOFTR_SIDE_MULTIPLE = 32  # px


def _make_loftr_runner(
    network: Any, images: Sequence[np.ndarray], device: torch.device, match_count: int
) -> BaselineRunner:
    """Random weights give no coarse matches, so a hook injects `match_count` of them to load the fine stage."""

    def inject_matches(_module: object, inputs: tuple[Any, ...], _output: object) -> None:
        data, cell_count = inputs[2], min(features.shape[1] for features in inputs[:2])
        cells, column_count = torch.randperm(cell_count, device=device)[:match_count], data["hw0_c"][1]
        points = _LOFTR_CELL_SIZE * torch.stack([cells % column_count, cells // column_count], 1)
        data.update(b_ids=0 * cells, m_bids=0 * cells, i_ids=cells, j_ids=cells, mconf=torch.ones_like(points[:, 0]))
        data.update(mkpts0_c=points, mkpts1_c=points.clone())

    network.to(device).coarse_matching.register_forward_hook(inject_matches)
    batch = {}
    for index, image in enumerate(images):
        gray = torch.tensor(image.mean(-1) / 255, dtype=torch.float32, device=device)[None, None]
        padding = 0, -gray.shape[3] % _LOFTR_SIDE_MULTIPLE, 0, -gray.shape[2] % _LOFTR_SIDE_MULTIPLE
        batch[f"image{index}"] = torch.nn.functional.pad(gray, padding)
    return lambda: network(batch)


def list_installed_baselines() -> list[str]:
    return ["RootSIFT", *(["EfficientLoFTR", "LoFTR"] if find_spec("kornia") else [])]


def load_baseline(
    name: str, images: Sequence[np.ndarray], long_side: int, device: torch.device, match_count: int
) -> BaselineRunner:
    """Return a function that runs the baseline `name` on two RGB `images`, resized to `long_side` px.

    A learned baseline runs only its network, in float32, and its fine stage refines `match_count` matches.
    """
    if name == "RootSIFT":
        return lambda: SiftMethod(long_side).match(images)
    if name == "LoFTR":
        from kornia.feature import LoFTR

        network = LoFTR(pretrained=None).eval()
    else:
        from kornia.feature.efficient_loftr.efficient_loftr import EfficientLoFTR, reparameter

        network = reparameter(EfficientLoFTR(pretrained=None).eval())
    resized_images = [resize_for_reference(image, long_side) for image in images]
    return _make_loftr_runner(network, resized_images, device, match_count)
