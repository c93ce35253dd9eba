"""Process-wide tuning for inference. Nothing here imports torch, which reads some of these settings as it loads."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # parameters of glibc's mallopt


def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def configure_process() -> None:
    """Tune the whole process for matching. Call it before torch is imported; existing variables are kept."""
    # OpenMP's threads spin while they wait, which is several times slower once another process needs a core.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    # oneDNN caches a kernel for each shape, and most crops have a new one: gigabytes over a scene.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "16")
    if libc := _load_glibc():  # Reuse large blocks, instead of faulting in new pages for every tensor.
        libc.mallopt(_M_MMAP_THRESHOLD, 128 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def release_free_memory() -> None:
    """Return free heap pages to the system, including those of each thread's arena, which no other can reuse."""
    if libc := _load_glibc():
        libc.malloc_trim(0)
