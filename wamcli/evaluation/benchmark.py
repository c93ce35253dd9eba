"""Timing several methods on one pair. Their rounds are interleaved, so that changes in system load affect all."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from wamcli.colmap.subprocess_runner import SubprocessRunner
from wamcli.evaluation.timing import (
    BenchmarkEntry,
    BenchmarkOptions,
    TimingSample,
    count_flops,
    measure_peak_flops,
    measure_peak_memory,
    measure_sample,
)
from wamcli.geometry import get_size, warp_image


@dataclass(frozen=True, kw_only=True)
class Timing:
    name: str  # of a preset or a baseline
    seconds: float  # the median for one pair
    stage_seconds: dict[str, float]  # the median of each stage; empty for a baseline
    peak_memory_bytes: int
    precision: str
    flop_count: int  # for one pair
    peak_flops_per_second: float  # of a large matrix product in that precision

    @property
    def utilization(self) -> float:
        """The achieved FLOP rate, as a ratio of the peak."""
        return self.flop_count / self.seconds / self.peak_flops_per_second

    def to_json(self) -> dict[str, object]:
        return {
            "name": self.name,
            "seconds": self.seconds,
            "steps": self.stage_seconds,
            "peak_bytes": self.peak_memory_bytes,
            "precision": self.precision,
            "operations": self.flop_count,
            "peak_operations_a_second": self.peak_flops_per_second,
            "share_of_peak": self.utilization,
        }


@dataclass(frozen=True)
class _Worker:
    entry: BenchmarkEntry
    process: SubprocessRunner
    samples: list[TimingSample]

    def compute_timing(self) -> Timing:
        peak_memory_bytes = self.process.call(measure_peak_memory, self.entry)  # before the measurements that add to it
        flop_count = self.process.call(count_flops, self.entry)
        precision, peak_flops_per_second = self.process.call(measure_peak_flops, self.entry)
        return Timing(
            name=self.entry.name,
            seconds=median(sample.seconds for sample in self.samples),
            stage_seconds={
                stage: median(sample.stage_seconds[stage] for sample in self.samples)
                for stage in self.samples[0].stage_seconds
            },
            peak_memory_bytes=peak_memory_bytes,
            precision=precision,
            flop_count=flop_count,
            peak_flops_per_second=peak_flops_per_second,
        )


def write_sample_pair(directory: Path) -> tuple[Path, Path]:
    """Write an easy 640x480 pair, made from the sample image of matplotlib, and return its paths."""
    from matplotlib.cbook import get_sample_data

    with Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)) as source:  # type: ignore[arg-type]
        image0 = np.array(source.resize((640, 480), box=(0, 60, 512, 444)))
    image1 = warp_image(image0, np.array([[0.95, 0.06, 8], [-0.04, 0.97, 20], [-6e-5, 0, 1]]), get_size(image0))
    paths = directory / "a.jpg", directory / "b.jpg"
    for path, pixels in zip(paths, (image0, image1), strict=True):
        Image.fromarray(pixels).save(path, quality=92)
    return paths


def run_benchmark(
    names: Sequence[str],
    image_paths: tuple[Path, Path] | None,
    options: BenchmarkOptions,
    on_progress: Callable[[int, int], None],
) -> list[Timing]:
    """Time each preset or baseline in `names` on `image_paths`, or on the sample pair, after one warm-up round.

    List the presets first: a baseline's fine stage is given as many coarse matches as the last preset found.
    """
    with ExitStack() as stack:
        image_paths = image_paths or write_sample_pair(Path(stack.enter_context(TemporaryDirectory())))
        workers: list[_Worker] = []
        coarse_match_count, step_count = 0, len(names) * (options.round_count + 2)
        for name in names:
            entry = BenchmarkEntry(name, image_paths, options, coarse_match_count)
            process = stack.enter_context(closing(SubprocessRunner(options.verbose, name)))
            coarse_match_count = process.call(measure_sample, entry).coarse_match_count or coarse_match_count
            workers.append(_Worker(entry, process, []))
            on_progress(len(workers), step_count)
        for completed_count, worker in enumerate(workers * options.round_count, len(workers) + 1):
            worker.samples.append(worker.process.call(measure_sample, worker.entry))
            on_progress(completed_count, step_count)
        timings = []
        for completed_count, worker in enumerate(workers, step_count - len(workers) + 1):
            timings.append(worker.compute_timing())
            on_progress(completed_count, step_count)
        return timings
