"""Opening the match store, the image cache and the executor of an output directory."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from wamcli.errors import InputError
from wamcli.io.outputs import MANIFEST_NAME, WORK_DIRECTORY_NAME, write_manifest
from wamcli.matching.matcher import Matcher
from wamcli.process import release_free_memory
from wamcli.sfm.executors import Executor, LocalExecutor
from wamcli.sfm.image_cache import ImageCache
from wamcli.sfm.options import DEFAULT_SFM_OPTIONS, SfmOptions, compute_options_digest
from wamcli.sfm.ray_executor import RayExecutor
from wamcli.sfm.store import MatchStore


def _create_work_directory(output_directory: Path) -> Path:
    work_directory = output_directory / WORK_DIRECTORY_NAME
    if not (work_directory / MANIFEST_NAME).exists():
        work_directory.mkdir(parents=True, exist_ok=True)
        if any(work_directory.iterdir()):
            raise InputError(f"{work_directory}: was not created by wam; move it away, or choose another -o")
        write_manifest(work_directory)
    return work_directory


@contextmanager
def open_resources(
    matcher: Matcher, output_directory: Path, options: SfmOptions = DEFAULT_SFM_OPTIONS, ray_address: str | None = None
) -> Iterator[tuple[MatchStore, ImageCache, Executor]]:
    """Lock `output_directory` for the block. With `ray_address`, the executor matches on that Ray cluster."""
    matcher = matcher.with_options(matcher.options.for_track_building())
    settings = f"{matcher.compute_cache_key()} {compute_options_digest(options.pair_matches)}"
    with ExitStack() as stack:
        executor: Executor = (
            RayExecutor(ray_address, matcher, options.pair_matches)
            if ray_address
            else LocalExecutor(matcher, options.pair_matches)
        )
        stack.callback(executor.close)
        store_path = _create_work_directory(output_directory) / "matches.sqlite"
        store = stack.enter_context(closing(MatchStore(store_path, settings)))
        image_cache = ImageCache(matcher.engine, store, matcher.options.max_resolution, options.retrieval)
        stack.callback(image_cache.clear)
        yield store, image_cache, executor


def clear_caches(store: MatchStore, image_cache: ImageCache, executor: Executor) -> None:
    """Release the memory that one stage has filled, for the next stage."""
    executor.clear_cache()
    image_cache.clear()
    store.clear_cache()
    release_free_memory()
