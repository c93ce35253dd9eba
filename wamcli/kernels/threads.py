"""Multithreaded execution of kernels. Numba's threading layer would load a second OpenMP runtime next to torch's."""

import ctypes
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import torch

_OpenMpTask = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_OMP_PAUSE_SOFT = 1


@cache
def _find_openmp_function(name: str) -> Any:
    """Return a function of the OpenMP runtime that torch has loaded on Linux, or None."""
    return getattr(ctypes.CDLL(torch._C.__file__), name, None) if sys.platform == "linux" else None


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="wam-kernel")


def _stop_openmp_threads() -> None:
    """A forked child inherits GNU OpenMP's pool without its threads, and would deadlock waiting for them."""
    if pause := _find_openmp_function("omp_pause_resource_all"):
        pause(_OMP_PAUSE_SOFT)  # Both processes start a new pool when they next need one.


def _reset_threads_in_child() -> None:
    _get_thread_pool.cache_clear()
    if not _find_openmp_function("omp_pause_resource_all"):
        torch.set_num_threads(1)


if sys.platform != "win32":
    os.register_at_fork(before=_stop_openmp_threads, after_in_child=_reset_threads_in_child)


def _run_on_threads(task: Callable[[], None], thread_count: int) -> None:
    # torch's OpenMP threads busy-wait after each operation and would compete with a second pool, so reuse them.
    if parallel := _find_openmp_function("GOMP_parallel"):
        parallel(_OpenMpTask(lambda _: task()), None, thread_count, 0)
    else:
        futures = [_get_thread_pool().submit(task) for _ in range(thread_count - 1)]
        task()
        wait(futures)


def parallel_for(function: Callable[..., None], job_count: int, *arguments: Any) -> None:
    """Call `function(start, stop, *arguments)` on chunks of `range(job_count)`, with torch's thread count."""
    thread_count = torch.get_num_threads()
    chunk_count = min(thread_count, job_count)
    if chunk_count <= 1:
        return function(0, job_count, *arguments)
    chunk_indices, errors = iter(range(chunk_count)), []

    def run_chunks() -> None:
        try:
            for chunk in chunk_indices:
                function(job_count * chunk // chunk_count, job_count * (chunk + 1) // chunk_count, *arguments)
        except BaseException as error:  # Includes KeyboardInterrupt: no exception can propagate through OpenMP.
            errors.append(error)

    _run_on_threads(run_chunks, thread_count)
    if errors:
        raise errors[0]
