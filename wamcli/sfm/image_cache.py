"""Data derived from single images, kept in memory for as long as it fits."""

from collections.abc import Hashable, Sequence
from threading import Lock

import numpy as np
from cachetools import LRUCache, cached

from wamcli.errors import ImageDecodeError
from wamcli.io.image_records import ImageRecord
from wamcli.matching.image_pyramid import ImagePyramid
from wamcli.matching.inference import InferenceEngine
from wamcli.matching.packed_pyramid import BandpassPyramid, GrayPyramid, build_pyramid
from wamcli.sfm.options import RetrievalOptions, compute_options_digest
from wamcli.sfm.progress import ProgressCallback, ignore_progress
from wamcli.sfm.retrieval_features import RetrievalFeatures
from wamcli.sfm.store import MatchStore
from wamcli.sfm.threads import run_in_threads

_FEATURE_CACHE_BYTES, _BANDPASS_CACHE_BYTES, _MASK_CACHE_BYTES = 150 << 20, 900 << 20, 200 << 20
_BANDPASS_QUANTIZATION_STEP = np.float32(1 / 50_000)  # Bandpass pyramids are cached as int16.


class ImageCache:
    """Retrieval features, bandpass pyramids and masks, each in a thread-safe LRU cache that is bounded in bytes.

    A value larger than its cache is returned without being kept. Retrieval features are also persisted in `store`.
    `max_resolution` is the nominal side in px up to which images are decoded for their pyramids.
    """

    def __init__(
        self, engine: InferenceEngine, store: MatchStore, max_resolution: int, retrieval_options: RetrievalOptions
    ) -> None:
        self._engine, self._store, self._max_resolution = engine, store, max_resolution
        self._retrieval_options = retrieval_options
        features = LRUCache[Hashable, RetrievalFeatures](_FEATURE_CACHE_BYTES, lambda value: value.codes.nbytes)
        pyramids = LRUCache[Hashable, BandpassPyramid](_BANDPASS_CACHE_BYTES, lambda value: value.pixels.nbytes)
        masks = LRUCache[Hashable, np.ndarray | None](_MASK_CACHE_BYTES, lambda value: getattr(value, "nbytes", 0))
        self.get_retrieval_features = cached(features, lock=Lock())(self._load_retrieval_features)
        self._get_quantized_bandpass = cached(pyramids, lock=Lock())(self._compute_quantized_bandpass)
        self.get_mask = cached(masks, lock=Lock())(ImageRecord.read_mask)

    def clear(self) -> None:
        self.get_retrieval_features.cache_clear()
        self._get_quantized_bandpass.cache_clear()
        self.get_mask.cache_clear()

    def _load_retrieval_features(self, record: ImageRecord) -> RetrievalFeatures:
        options = self._retrieval_options

        def extract_features() -> bytes:
            image = ImagePyramid(record.read_image(2 * options.feature_side), record.read_mask())
            return RetrievalFeatures.extract(self._engine, image, options).to_bytes()

        name = f"retrieval_features {compute_options_digest(options)} {record.digest}"
        return RetrievalFeatures.from_bytes(self._store.read_or_compute_blob(name, extract_features))

    def preload_retrieval_features(
        self, records: Sequence[ImageRecord], progress: ProgressCallback = ignore_progress
    ) -> dict[ImageRecord, str]:
        """Load the features of all `records` on threads. Return the error of each image that cannot be decoded."""
        errors: dict[ImageRecord, str | None] = {}

        def try_load(record: ImageRecord) -> str | None:
            try:
                self.get_retrieval_features(record)
            except ImageDecodeError as error:
                return str(error)
            return None

        def collect_error(record: ImageRecord, error: str | None) -> None:
            errors[record] = error
            update(len(errors), len(records))

        with progress("Reading images") as update:
            run_in_threads(try_load, records, collect_error)
        return {record: error for record in records if (error := errors[record])}

    def read_gray_pyramid(self, record: ImageRecord) -> GrayPyramid:
        """Decode the image again: gray pyramids are not cached."""
        return GrayPyramid.from_levels(build_pyramid(record.read_image(self._max_resolution).pixels))

    def _compute_quantized_bandpass(self, record: ImageRecord) -> BandpassPyramid:
        pyramid = BandpassPyramid.from_gray(self.read_gray_pyramid(record))
        return BandpassPyramid((pyramid.pixels / _BANDPASS_QUANTIZATION_STEP).astype(np.int16), pyramid.table)

    def get_bandpass_pyramid(self, record: ImageRecord) -> BandpassPyramid:
        quantized = self._get_quantized_bandpass(record)
        return BandpassPyramid(quantized.pixels * _BANDPASS_QUANTIZATION_STEP, quantized.table)
