"""Measurements of one method. They run in a subprocess for each method, which isolates its peak memory."""

import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from wamcli.devices import select_device
from wamcli.evaluation.baselines import BaselineRunner, load_baseline
from wamcli.io.images import read_image
from wamcli.kernels.linear import apply_linear
from wamcli.kernels.onednn import make_flop_formulas
from wamcli.kernels.precision import has_onednn, use_precision
from wamcli.matching.correspondences import Correspondences
from wamcli.matching.matcher import Matcher
from wamcli.matching.options import PRESETS, FilterName
from wamcli.matching.stages import StageName
from wamcli.process import configure_process

_PEAK_REPEAT_COUNT = 6


@dataclass(frozen=True, kw_only=True)
class BenchmarkOptions:
    """`size`, `weights`, `filter` and `device` are those of `Matcher`. Baselines use `size` and `device`."""

    size: int | None = None
    weights: str | None = None
    filter: FilterName | None = None
    device: str = "auto"
    round_count: int = 3
    verbose: bool = False  # Show the output of the subprocesses.


@dataclass(frozen=True)
class BenchmarkEntry:
    name: str  # of a preset or a baseline
    image_paths: tuple[Path, Path]
    options: BenchmarkOptions
    coarse_match_count: int  # for a baseline's fine stage


@dataclass(frozen=True)
class TimingSample:
    seconds: float
    stage_seconds: dict[str, float]  # empty for a baseline
    coarse_match_count: int  # of the first pass; 0 for a baseline


@cache
def _load_method(entry: BenchmarkEntry) -> Matcher | BaselineRunner:
    configure_process()  # It speeds up any network, so it is applied to the baselines too.
    options = entry.options
    if entry.name in PRESETS:
        return Matcher(options.weights, entry.name, options.size, options.filter, options.device)  # type: ignore[arg-type]
    images = [read_image(path).pixels for path in entry.image_paths]
    long_side = options.size or PRESETS["paper"].network_size
    return load_baseline(entry.name, images, long_side, select_device(options.device), entry.coarse_match_count)


def _read_synchronized_clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


@torch.inference_mode()
def measure_sample(entry: BenchmarkEntry) -> TimingSample:
    """Match the pair once. A stage's time is summed over all passes."""
    method, device = _load_method(entry), select_device(entry.options.device)
    stage_seconds, match_counts = defaultdict[str, float](float), dict[str, int]()
    start_time = _read_synchronized_clock(device)
    if not isinstance(method, Matcher):
        method()
        return TimingSample(_read_synchronized_clock(device) - start_time, {}, 0)

    def record_stage(stage: StageName, matches: Correspondences | None) -> None:
        nonlocal start_time
        end_time = _read_synchronized_clock(device)
        stage_seconds[stage] += end_time - start_time
        match_counts.setdefault(stage, len(matches or ()))
        start_time = end_time

    image0, image1 = (method.prepare_image(path) for path in entry.image_paths)
    method.match_images((image0, image1), record_stage)
    return TimingSample(sum(stage_seconds.values()), dict(stage_seconds), match_counts.get("coarse", 0))


def count_flops(entry: BenchmarkEntry) -> int:
    """Return the FLOPs of torch's matrix products, convolutions and attention. Numba's few are not counted."""
    with FlopCounterMode(display=False, custom_mapping=make_flop_formulas(include_int8=has_onednn())) as counter:
        measure_sample(entry)
    return counter.get_total_flops()


def measure_peak_memory(entry: BenchmarkEntry) -> int:
    """Return the peak bytes of the process, or on CUDA of the device. It is 0 for a CPU on Windows."""
    if (device := select_device(entry.options.device)).type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@torch.inference_mode()
def measure_peak_flops(entry: BenchmarkEntry) -> tuple[str, float]:
    """Return the method's precision, and the FLOPs per second of a large matrix product in that precision."""
    method, device = _load_method(entry), select_device(entry.options.device)
    precision = method.engine.precision if isinstance(method, Matcher) else "float32"
    side, dtype = 8192 if device.type == "cuda" else 2048, torch.bfloat16 if precision == "bfloat16" else torch.float32
    matrix, durations = torch.randn(side, side, device=device, dtype=dtype), []
    for _ in range(_PEAK_REPEAT_COUNT):
        start_time = _read_synchronized_clock(device)
        with use_precision(precision, device):
            apply_linear(matrix, matrix)
        durations.append(_read_synchronized_clock(device) - start_time)
    return precision, 2 * side**3 / min(durations)
