"""Network inference for the pipelines: views of images in, matches out."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from wamcli.devices import uses_cuda_fast_path
from wamcli.geometry import Size, is_inside, make_pixel_grid, transform_points
from wamcli.kernels.batching import Batcher, NetworkStage
from wamcli.kernels.cuda_graphs import CudaGraphCache
from wamcli.kernels.precision import Precision, use_precision
from wamcli.kernels.similarity import compute_selected_scores
from wamcli.matching.coarse_filters import apply_filter, propose_matches
from wamcli.matching.correspondences import Correspondences
from wamcli.matching.encoding_cache import EncodingCache
from wamcli.matching.image_pyramid import ImagePyramid
from wamcli.matching.options import FilterName
from wamcli.matching.views import AffineView
from wamcli.network.checkpoint import WeightSettings
from wamcli.network.model import CELL_SIZE, Features, WovenAnchorMatcher, normalize_image, pad_to_square

REFERENCE_BORDER = 2 * CELL_SIZE  # The reference drops coarse matches within this many pixels of an edge.


@dataclass(frozen=True)
class EncodedView:
    """The features of one network input. Positions are pixels of that input."""

    features: Features
    cell_indices: np.ndarray  # flat indices of the cells that take part in matching
    size: Size  # without padding

    @classmethod
    def from_masked_features(cls, features: Features) -> Self:
        assert features.mask is not None
        mask = features.mask[0].cpu().numpy()
        return cls(features, np.flatnonzero(mask), (CELL_SIZE * int(mask[0].sum()), CELL_SIZE * int(mask[:, 0].sum())))

    @property
    def nbytes(self) -> int:
        return self.features.cells.nbytes + self.features.quarter.nbytes

    @property
    def positions(self) -> np.ndarray:
        """(n, 2), of the cells in `cell_indices`."""
        rows, columns = np.divmod(self.cell_indices, self.features.cells.shape[2])
        return CELL_SIZE * np.stack([columns, rows], 1).astype(float)


EncodedPair = tuple[EncodedView, EncodedView]


@dataclass(frozen=True)
class CoarseMatches:
    encodings: EncodedPair  # after the context module, if it ran
    cell_indices: np.ndarray  # (n, 2) flat indices
    cell_matches: Correspondences  # with both points at their cells' positions
    interpolated_points1: np.ndarray  # (n, 2), from the scores of the neighboring cells


class InferenceEngine:
    """The network on one device, in one precision. Several threads may use it at once."""

    def __init__(
        self,
        network: WovenAnchorMatcher,
        settings: WeightSettings,
        device: torch.device,
        precision: Precision = "float32",
    ) -> None:
        self.network, self.settings, self.device, self.precision = network.to(device), settings, device, precision
        self.encoding_cache = EncodingCache[EncodedView]()
        self._encoder_stage: NetworkStage = self._run_encoder
        self._context_stage: NetworkStage = self._run_unpadded_context
        if uses_cuda_fast_path(device):
            self.run_in_batches()

    def run_in_batches(self) -> None:
        """Batch the concurrent calls of several threads. The context module of padded inputs is not batched."""
        lock = threading.Lock()
        self._encoder_stage = Batcher(CudaGraphCache(self._run_encoder), lock)
        self._context_stage = Batcher(CudaGraphCache(self._run_unpadded_context), lock)

    def _run_encoder(self, images: Tensor) -> Sequence[Tensor]:
        features = self.network.encode(images)
        return features.quarter, features.cells

    def _run_unpadded_context(self, cells0: Tensor, cells1: Tensor) -> Sequence[Tensor]:
        inputs = (Features(cells, cells, None) for cells in (cells0, cells1))
        return [features.cells for features in self.network.apply_context(*inputs)]

    def _apply_context(self, first: Features, second: Features) -> Sequence[Features]:
        if first.mask is not None or second.mask is not None:
            return self.network.apply_context(first, second)
        cells0, cells1 = self._context_stage(first.cells, second.cells)
        return replace(first, cells=cells0), replace(second, cells=cells1)

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def encode(self, pixels: np.ndarray, cell_mask: np.ndarray | None = None, padded_side: int = 0) -> EncodedView:
        """Encode (height, width, 3) uint8 `pixels`, whose sides are multiples of CELL_SIZE.

        `cell_mask` is true for the cells that may match. `padded_side` pads to a square, as the reference does.
        """
        height, width = pixels.shape[:2]
        cell_mask = np.ones((height // CELL_SIZE, width // CELL_SIZE), bool) if cell_mask is None else cell_mask
        image, padding_masks = normalize_image(self._to_tensor(pixels)), None
        if padded_side > min(width, height):
            image, padding_mask = pad_to_square(image, padded_side)
            padding_masks = padding_mask[None]
            cell_mask = np.pad(cell_mask, [(0, len(padding_mask) - length) for length in cell_mask.shape])
        with use_precision(self.precision, self.device):
            quarter, cells = self._encoder_stage(image[None])
        return EncodedView(Features(quarter, cells, padding_masks), np.flatnonzero(cell_mask), (width, height))

    def encode_view(self, image: ImagePyramid, view: AffineView, use_cache: bool = False) -> EncodedView:
        """Render and encode `view`. `use_cache` suits views that do not depend on the other image of the pair."""
        if use_cache:
            return self.encoding_cache.get_or_compute(image, view, lambda: self.encode_view(image, view))
        cell_mask = image.is_valid(transform_points(view.image_from_view, make_pixel_grid(view.size, CELL_SIZE)))
        return self.encode(image.render(view.view_from_image, view.size), cell_mask)

    def _interpolate_positions(
        self, queries: Tensor, descriptors: Tensor, encoding: EncodedView, positions: np.ndarray
    ) -> np.ndarray:
        """Training makes the square roots of the probabilities the bilinear weights of the true position."""
        column_count = encoding.features.cells.shape[2]
        neighbors = positions[:, None] + (make_pixel_grid((3, 3)).reshape(-1, 2) - 1) * CELL_SIZE
        is_valid = is_inside(neighbors, encoding.size)
        flat_indices = ((neighbors / CELL_SIZE) @ [1, column_count]).astype(np.int64) * is_valid
        scores = np.where(is_valid, compute_selected_scores(queries, descriptors, flat_indices), -np.inf)
        weights = (np.exp((scores - scores.max(1, keepdims=True)) / 2) - 0.1).clip(0)
        return np.einsum("nk,nkd->nd", weights / weights.sum(1, keepdims=True), neighbors)

    def match(
        self,
        first: EncodedView,
        second: EncodedView,
        filter: FilterName,
        use_context: bool,
        use_reference_thresholds: bool,
    ) -> CoarseMatches:
        """Match cells, after the context module if `use_context`.

        `use_reference_thresholds` applies the reference's confidence, threshold and border instead of the weights'.
        """
        with use_precision(self.precision, self.device):
            if use_context:
                features0, features1 = self._apply_context(first.features, second.features)
                first, second = replace(first, features=features0), replace(second, features=features1)
            all_descriptors0, all_descriptors1 = (
                self.network.compute_descriptors(encoding.features.cells, self.settings.cosine_scale).flatten(0, 2)
                for encoding in (first, second)
            )
        descriptors0 = all_descriptors0.index_select(0, self._to_tensor(first.cell_indices))
        descriptors1 = all_descriptors1.index_select(0, self._to_tensor(second.cell_indices))
        settings = WeightSettings() if use_reference_thresholds else self.settings
        proposals = propose_matches(descriptors0, descriptors1, settings.no_match_score, self.precision)
        points0, points1 = first.positions[proposals.indices0], second.positions[proposals.indices1]
        is_allowed = proposals.confidence > settings.coarse_threshold
        if use_reference_thresholds:
            is_allowed &= is_inside(points0, first.size, REFERENCE_BORDER)
            is_allowed &= is_inside(points1, second.size, REFERENCE_BORDER)
        kept = apply_filter(proposals, is_allowed, filter)
        indices0, indices1 = proposals.indices0[kept], proposals.indices1[kept]
        matches = Correspondences.from_points(points0, points1, proposals.confidence)[kept]
        points1 = matches.points1
        if not use_reference_thresholds:
            queries = descriptors0.index_select(0, self._to_tensor(indices0))
            points1 = self._interpolate_positions(queries, all_descriptors1, second, points1)
        cell_indices = np.stack([first.cell_indices[indices0], second.cell_indices[indices1]], 1)
        return CoarseMatches((first, second), cell_indices, matches, points1)

    def match_cells(self, features0: Features, features1: Features) -> np.ndarray:
        """Return the reference's coarse matches of two padded single images, as (n, 2) flat cell indices."""
        first, second = map(EncodedView.from_masked_features, (features0, features1))
        return self.match(first, second, "none", use_context=False, use_reference_thresholds=True).cell_indices

    def refine(
        self, encodings: EncodedPair, cell_matches: Correspondences, threshold: float, keep_confidence: bool = False
    ) -> Correspondences:
        """Run the fine stage, and return the matches above `threshold`, with its confidence or their former one."""
        cells0, cells1 = (
            self._to_tensor((points // CELL_SIZE).astype(np.int64))
            for points in (cell_matches.points0, cell_matches.points1)
        )
        with use_precision(self.precision, self.device):
            fine = self.network.refine(
                encodings[0].features, encodings[1].features, torch.zeros_like(cells0[:, 0]), cells0, cells1
            )
        shift0, shift1, confidence = (tensor.cpu().numpy() for tensor in (fine.shift0, fine.shift1, fine.confidence))
        refined = Correspondences(
            cell_matches.points0 + shift0,
            cell_matches.points1 + shift1,
            cell_matches.confidence if keep_confidence else confidence,
            cell_matches.local_affines,
        )
        return refined[confidence > threshold]
