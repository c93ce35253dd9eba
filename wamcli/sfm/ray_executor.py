"""Matching pairs on a Ray cluster. Images and weights are sent as bytes, so the nodes need no shared file system."""

import socket
import tempfile
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch
from cachetools import LRUCache, cached

from wamcli import __version__
from wamcli.errors import InputError
from wamcli.io.image_records import ImageRecord
from wamcli.matching.encoding_cache import DEFAULT_MAX_BYTES, EncodingCache
from wamcli.matching.image_pyramid import ImagePyramid
from wamcli.matching.matcher import Matcher
from wamcli.matching.options import PipelineOptions, PresetName
from wamcli.process import configure_process
from wamcli.sfm.executors import PYRAMID_CACHE_BYTES, PairCallback, RecordPair, Worker, read_image_pyramid
from wamcli.sfm.options import PairMatchOptions
from wamcli.sfm.pair_matches import PairMatches
from wamcli.sfm.threads import MAX_THREAD_COUNT

_TASKS_PER_CORE = 2  # One runs while the images of the other are transferred.
_MAX_RETRIES = 5
_CONNECT_TIMEOUT_SECONDS = 10
_UPLOAD_CACHE_BYTES = 550 << 20


@dataclass(frozen=True)
class _WorkerConfiguration:
    version: str
    weights: Any  # Ray's reference to the bytes of the weights file
    preset: PresetName
    pipeline_options: PipelineOptions
    pair_match_options: PairMatchOptions


@dataclass(frozen=True)
class _RemoteImage:
    record: ImageRecord
    contents: Any  # Ray's reference to the bytes of the image and of its mask

    @property
    def is_wide_angle(self) -> bool:
        return self.record.is_wide_angle


def _upload_image(record: ImageRecord) -> _RemoteImage:
    import ray

    return _RemoteImage(record, ray.put(record.read_contents()))


def _read_remote_pyramid(matcher: Matcher, image: _RemoteImage) -> ImagePyramid:
    import ray

    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, name) for name in ("image", "mask")]
        for path, content in zip(paths, ray.get(image.contents), strict=False):
            path.write_bytes(content)
        return read_image_pyramid(
            matcher, replace(image.record, path=paths[0], mask_path=image.record.mask_path and paths[1])
        )


@lru_cache(maxsize=1)  # Ray reuses its processes, so each loads the weights once.
def _get_worker(configuration: _WorkerConfiguration, device: str) -> Worker[_RemoteImage]:
    import ray

    if configuration.version != __version__:
        raise InputError(
            f"a Ray node has wam {__version__}, and this machine {configuration.version}; install the same version"
        )
    configure_process()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as directory:
        weights_path = Path(directory, "weights")
        weights_path.write_bytes(ray.get(configuration.weights))
        matcher = Matcher(weights_path, configuration.preset, device=device)
    # A Ray process does the work of one local thread, so it gets that fraction of both caches.
    matcher.engine.encoding_cache = EncodingCache(DEFAULT_MAX_BYTES // MAX_THREAD_COUNT)
    return Worker(
        matcher.with_options(configuration.pipeline_options),
        configuration.pair_match_options,
        _read_remote_pyramid,
        PYRAMID_CACHE_BYTES // MAX_THREAD_COUNT,
    )


def _match_pair(
    configuration: _WorkerConfiguration, device: str, first: _RemoteImage, second: _RemoteImage
) -> PairMatches:
    return _get_worker(configuration, device).match_pair(first, second)


def _check_reachable(address: str) -> None:
    """Raise OSError unless `address` accepts connections. `ray.init` would retry for many minutes."""
    url = urlsplit(address if "://" in address else f"//{address}")
    if url.port:
        socket.create_connection((url.hostname, url.port), _CONNECT_TIMEOUT_SECONDS).close()


class RayExecutor:
    """Matches in stateless tasks, which Ray runs again elsewhere if their worker or node fails."""

    def __init__(self, address: str, matcher: Matcher, options: PairMatchOptions) -> None:
        try:
            import ray
        except ImportError:
            raise InputError("--ray needs Ray: pip install ray") from None
        try:
            _check_reachable(address)
            ray.init(address, logging_level="error", log_to_driver=False)
        except (OSError, ValueError) as error:
            raise InputError(f"--ray {address}: no cluster is reachable at this address ({error})") from error
        weights = ray.put(matcher.weights.path.read_bytes())
        self._configuration = _WorkerConfiguration(__version__, weights, matcher.preset, matcher.options, options)
        self._remote_images = LRUCache[Hashable, _RemoteImage](
            _UPLOAD_CACHE_BYTES, getsizeof=lambda image: image.record.path.stat().st_size
        )
        self._get_remote_image = cached(self._remote_images)(_upload_image)
        # Several processes use one GPU, because the stages around the network need a core each.
        gpu_task = ray.remote(num_cpus=1, num_gpus=1 / MAX_THREAD_COUNT, max_calls=0, max_retries=_MAX_RETRIES)
        cpu_task = ray.remote(num_cpus=1, max_retries=_MAX_RETRIES)
        self._tasks_by_device = {"cuda": gpu_task(_match_pair), "cpu": cpu_task(_match_pair)}

    def match_pairs(self, pairs: Iterable[RecordPair], on_result: PairCallback) -> None:
        import ray

        resources = ray.cluster_resources()
        core_count = max(1, int(resources.get("CPU", 0)))
        gpu_worker_count = min(core_count, MAX_THREAD_COUNT * int(resources.get("GPU", 0)))
        pending_pairs, running = iter(pairs), {}

        def submit_next_pair(device: str) -> None:
            if pair := next(pending_pairs, None):
                images = map(self._get_remote_image, pair)
                running[self._tasks_by_device[device].remote(self._configuration, device, *images)] = pair, device

        for device in (["cuda"] * gpu_worker_count + ["cpu"] * (core_count - gpu_worker_count)) * _TASKS_PER_CORE:
            submit_next_pair(device)
        while running:
            [completed_task], _ = ray.wait(list(running))
            pair, device = running.pop(completed_task)
            submit_next_pair(device)
            try:
                matches = ray.get(completed_task)
            except ray.exceptions.RayError as error:
                cause = getattr(error, "cause", error)
                raise InputError(f"Ray could not match {pair[0].name} and {pair[1].name}: {cause}") from error
            on_result(pair, matches)

    def clear_cache(self) -> None:
        self._remote_images.clear()

    def close(self) -> None:
        import ray

        self.clear_cache()
        ray.shutdown()
