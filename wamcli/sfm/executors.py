"""Matching many pairs concurrently: the executor protocol, and the executor for this machine."""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from queue import SimpleQueue
from threading import Lock
from typing import Protocol

from cachetools import LRUCache, cached

from wamcli.devices import use_device
from wamcli.io.image_records import ImageRecord
from wamcli.matching.image_pyramid import ImagePyramid
from wamcli.matching.matcher import Matcher
from wamcli.sfm.options import PairMatchOptions
from wamcli.sfm.pair_matches import PairMatches
from wamcli.sfm.threads import MAX_THREAD_COUNT, run_in_threads

RecordPair = tuple[ImageRecord, ImageRecord]
PairCallback = Callable[[RecordPair, PairMatches], None]
PYRAMID_CACHE_BYTES = 550 << 20


class Executor(Protocol):
    def match_pairs(self, pairs: Iterable[RecordPair], on_result: PairCallback) -> None:
        """Match `pairs`, and call `on_result` on the calling thread in order of completion."""

    def clear_cache(self) -> None:
        """Release the images that were kept for further pairs."""

    def close(self) -> None: ...


class ImageSource(Hashable, Protocol):
    @property
    def is_wide_angle(self) -> bool: ...


class Worker[Source: ImageSource]:
    """One matcher, and the pyramids of its most recently used images. Several threads may use it at once."""

    def __init__(
        self,
        matcher: Matcher,
        options: PairMatchOptions,
        read_pyramid: Callable[[Matcher, Source], ImagePyramid],
        cache_bytes: int,
    ) -> None:
        self._matcher, self._options = matcher, options
        cache = LRUCache[Hashable, ImagePyramid](cache_bytes, getsizeof=lambda pyramid: pyramid.nbytes)
        self._get_pyramid = cached(cache, lock=Lock())(partial(read_pyramid, matcher))

    def match_pair(self, first: Source, second: Source) -> PairMatches:
        with use_device(self._matcher.device):
            images = self._get_pyramid(first), self._get_pyramid(second)
            is_wide_angle = first.is_wide_angle or second.is_wide_angle
            return PairMatches.from_estimate(*self._matcher.match_images(images), images, self._options, is_wide_angle)

    def clear_cache(self) -> None:
        self._get_pyramid.cache_clear()
        self._matcher.engine.encoding_cache.clear()


def read_image_pyramid(matcher: Matcher, record: ImageRecord) -> ImagePyramid:
    return matcher.prepare_image(record.read_file(), record.read_mask())


class LocalExecutor:
    """Matches on threads, with one worker for each of the matcher's devices."""

    def __init__(self, matcher: Matcher, options: PairMatchOptions) -> None:
        self._workers = [
            Worker(replica, options, read_image_pyramid, PYRAMID_CACHE_BYTES)
            for replica in matcher.replicate_on_devices()
        ]

    def match_pairs(self, pairs: Iterable[RecordPair], on_result: PairCallback) -> None:
        idle_workers: SimpleQueue[Worker[ImageRecord]] = SimpleQueue()
        for worker in self._workers * MAX_THREAD_COUNT:
            idle_workers.put(worker)

        def match_pair(pair: RecordPair) -> PairMatches:
            worker = idle_workers.get()
            try:
                return worker.match_pair(*pair)
            finally:
                idle_workers.put(worker)

        run_in_threads(match_pair, pairs, on_result, idle_workers.qsize())

    def clear_cache(self) -> None:
        for worker in self._workers:
            worker.clear_cache()

    def close(self) -> None:
        self.clear_cache()
