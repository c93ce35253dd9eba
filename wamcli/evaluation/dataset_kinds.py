"""The kinds of pair dataset that `wam eval` scores. Light enough for `--help` to import."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class DatasetKind:
    name: Literal["pose", "homography", "megadepth", "scannet", "hpatches"]
    summary: str
    default_threshold: float | None = None  # px, of RANSAC; None if a published protocol fixes it
    default_size: int | None = None  # px; None for the preset's network size
    is_size_short_side: bool = False  # The protocol then resizes the images, and the method keeps its default size.
    has_index_files: bool = False  # LoFTR's, which list the pairs

    @property
    def is_published(self) -> bool:
        return self.default_threshold is None


DATASET_KINDS = (
    DatasetKind(name="pose", summary="Relative pose AUC, on scenes of images/ and pairs.txt.", default_threshold=1.0),
    DatasetKind(
        name="homography",
        summary="Homography AUC, on sequences of images 1, 2, ... and H_1_2, ...",
        default_threshold=3.0,
    ),
    DatasetKind(name="megadepth", summary="MegaDepth-1500, by the paper's protocol.", has_index_files=True),
    DatasetKind(
        name="scannet", summary="ScanNet-1500, by the paper's protocol.", default_size=640, has_index_files=True
    ),
    DatasetKind(
        name="hpatches",
        summary="HPatches, by the paper's protocol; --size is the short side.",
        default_size=480,
        is_size_short_side=True,
    ),
)
