"""The encodings of recently used views, so that an image in several pairs is encoded once."""

import threading
import weakref
from collections.abc import Callable
from typing import Protocol

import numpy as np
from cachetools import LRUCache

from wamcli.matching.image_pyramid import ImagePyramid
from wamcli.matching.views import AffineView

DEFAULT_MAX_BYTES = 550 << 20


class _HasByteCount(Protocol):
    @property
    def nbytes(self) -> int: ...


class EncodingCache[Encoding: _HasByteCount]:
    """Thread-safe and bounded in bytes. It does not keep an image alive, and drops the encodings of deleted ones."""

    def __init__(self, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self._encodings = LRUCache[tuple[weakref.ref[ImagePyramid], bytes], Encoding](max_bytes, lambda x: x.nbytes)
        self._lock = threading.Lock()

    @property
    def byte_count(self) -> float:
        return self._encodings.currsize

    def get_or_compute(self, image: ImagePyramid, view: AffineView, compute: Callable[[], Encoding]) -> Encoding:
        key = weakref.ref(image), np.r_[view.view_from_image.ravel(), view.size].tobytes()
        with self._lock:
            if (encoding := self._encodings.get(key)) is not None:
                return encoding
            for stale_key in [cached_key for cached_key in self._encodings if cached_key[0]() is None]:
                del self._encodings[stale_key]
        encoding = compute()
        if encoding.nbytes <= self._encodings.maxsize:
            with self._lock:
                self._encodings[key] = encoding
        return encoding

    def clear(self) -> None:
        with self._lock:
            self._encodings.clear()
