"""Low-resolution local features for retrieval, their overlap score and their VLAD aggregation."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch.nn.functional import normalize

from wamcli.geometry import compute_nominal_side
from wamcli.kernels.similarity import find_nearest_neighbors
from wamcli.matching.correspondences import Correspondences
from wamcli.matching.image_pyramid import ImagePyramid
from wamcli.matching.inference import InferenceEngine
from wamcli.matching.local_affine import fit_local_affines
from wamcli.matching.views import make_full_view
from wamcli.sfm.options import DEFAULT_SFM_OPTIONS, RetrievalOptions

_DESCRIPTOR_DIMENSION = 256


@dataclass(frozen=True)
class RetrievalFeatures:
    """The encoder's descriptors of the n unmasked cells of one image."""

    positions: np.ndarray  # (n, 2) int16, in the pixels of the network's input
    codes: np.ndarray  # (n, 256) int8, the quantized descriptors

    @classmethod
    @torch.inference_mode()
    def extract(
        cls, engine: InferenceEngine, image: ImagePyramid, options: RetrievalOptions = DEFAULT_SFM_OPTIONS.retrieval
    ) -> Self:
        view = make_full_view(image.size, np.eye(2) * options.feature_side / compute_nominal_side(image.size))
        encoded = engine.encode_view(image, view)
        descriptor_grid = engine.network.compute_descriptors(encoded.features.cells.float(), 1.0)
        descriptors = descriptor_grid.flatten(0, 2).cpu().numpy()[encoded.cell_indices]
        codes = descriptors * (127 / (abs(descriptors).max(1, keepdims=True, initial=0) + 1e-9))
        return cls(encoded.positions.astype(np.int16), codes.round().astype(np.int8))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        stream = io.BytesIO(data)
        return cls(np.load(stream), np.load(stream))

    def to_bytes(self) -> bytes:
        stream = io.BytesIO()
        np.save(stream, self.positions)
        np.save(stream, self.codes)
        return stream.getvalue()

    @property
    def descriptors(self) -> torch.Tensor:
        """(n, 256), with unit norm."""
        return normalize(torch.from_numpy(self.codes).float(), dim=1)


@torch.inference_mode()
def compute_overlap_score(
    first: RetrievalFeatures, second: RetrievalFeatures, options: RetrievalOptions = DEFAULT_SFM_OPTIONS.retrieval
) -> float:
    """Return the summed confidence of the mutual nearest neighbors that pass local affine filtering."""
    if not len(first.codes) or not len(second.codes):
        return 0
    forward, backward = find_nearest_neighbors(first.descriptors * options.inverse_temperature, second.descriptors)
    nearest = forward.index.numpy()
    confidence = (forward.probability * backward.probability[forward.index]).sqrt().numpy()
    is_mutual = backward.index.numpy()[nearest] == np.arange(len(nearest))
    matches = Correspondences.from_points(first.positions, second.positions[nearest], confidence)[is_mutual]
    neighbor_counts = fit_local_affines(matches, options.local_affine)[1]
    return float(matches.confidence[neighbor_counts >= options.local_affine.min_confident_neighbors].sum())


@dataclass(frozen=True)
class Vocabulary:
    """A VLAD vocabulary, which is learned from the scene itself."""

    whitening: np.ndarray  # (257, whitened_dimension); the last row is the offset
    centroids: np.ndarray  # (centroid_count, whitened_dimension)

    @classmethod
    def learn(
        cls, image_features: Sequence[RetrievalFeatures], options: RetrievalOptions = DEFAULT_SFM_OPTIONS.retrieval
    ) -> Self:
        """Fit a PCA whitening and spherical k-means centroids to a sample of the descriptors."""
        rng, dimension = np.random.default_rng(0), options.whitened_dimension
        image_samples = [
            rng.permutation(features.descriptors.numpy())[: options.vocabulary_samples_per_image]
            for features in image_features
        ]
        # The noise keeps the result defined for blank or completely masked images.
        noise = rng.normal(0, 1e-3, (options.centroid_count, _DESCRIPTOR_DIMENSION)).astype(np.float32)
        samples = np.concatenate([*image_samples, noise])
        variances, axes = np.linalg.eigh(np.cov(samples.T))
        projection = axes[:, -dimension:] / (variances[-dimension:] + 1e-6) ** 0.25
        whitening = np.r_[projection, [-samples.mean(0) @ projection]].astype(np.float32)
        whitened = normalize(torch.from_numpy(samples @ whitening[:-1] + whitening[-1]), dim=1)
        centroids = whitened[rng.permutation(len(whitened))[: options.centroid_count]]
        for _ in range(options.kmeans_iterations):
            centroids = normalize(centroids.index_add(0, (whitened @ centroids.T).argmax(1), whitened), dim=1)
        return cls(whitening, centroids.numpy())

    def compute_global_descriptor(self, features: RetrievalFeatures) -> np.ndarray:
        """Return the VLAD descriptor. It has unit norm, so the dot product of two is their cosine similarity."""
        whitening, centroids = torch.from_numpy(self.whitening), torch.from_numpy(self.centroids)
        whitened = normalize(features.descriptors @ whitening[:-1] + whitening[-1], dim=1)
        cosines, nearest = (whitened @ centroids.T).max(1)
        residuals = normalize(whitened - cosines[:, None] * centroids[nearest], dim=1)
        residual_sums = normalize(torch.zeros_like(centroids).index_add(0, nearest, residuals), dim=1)
        return normalize(residual_sums.flatten(), dim=0).numpy()
