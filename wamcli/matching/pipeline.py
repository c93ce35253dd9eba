"""The interface of the two pipelines."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from wamcli.matching.image_pyramid import ImagePair, ImagePyramid
from wamcli.matching.results import PairResult
from wamcli.matching.stages import StageCallback


@dataclass(frozen=True)
class NetworkInput:
    pixels: np.ndarray  # (height, width, 3) uint8
    input_from_image: np.ndarray  # 3x3, from pyramid pixels
    padded_side: int  # px, of the square to pad to; 0 for no padding


class Pipeline(Protocol):
    @property
    def decode_side(self) -> int | None:
        """The nominal side in px to which larger images are reduced, or None to decode them fully."""

    def make_network_input(self, image: ImagePyramid) -> NetworkInput:
        """Return what the network sees of `image` in the first pass."""

    def match(self, images: ImagePair, on_stage: StageCallback) -> PairResult: ...
