"""Evaluating one dataset at each of several image sizes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from wamcli.evaluation.dataset_kinds import DatasetKind
from wamcli.evaluation.datasets import EvaluationPair
from wamcli.evaluation.methods import MatchingMethod, SiftMethod, WamMethod
from wamcli.evaluation.protocols import make_protocol
from wamcli.evaluation.runner import EvaluationResult, run_evaluation
from wamcli.matching.matcher import Matcher
from wamcli.matching.options import PRESETS, PresetName


@dataclass(frozen=True, kw_only=True)
class SweepOptions:
    preset: PresetName  # Its network size is the default of a dataset that defines none.
    sizes: Sequence[int] = ()  # px; if empty, one run at the default size
    ransac_threshold: float | None = None  # px; None for the dataset's default
    use_sift: bool = False  # Score RootSIFT instead of the matcher.
    output_directory: Path | None = None  # for the result files; created if it is missing


@dataclass(frozen=True)
class SweepResult:
    evaluation: EvaluationResult
    size: int | None  # px; None if the images were not resized
    label: str  # the method, and the size if it was requested


def evaluate_sizes(
    kind: DatasetKind,
    pairs: Sequence[EvaluationPair],
    options: SweepOptions,
    load_matcher: Callable[[int | None], Matcher],
    show_progress: Callable[[str], AbstractContextManager[Callable[[int, int], None]]],
) -> Iterator[SweepResult]:
    """Yield the result at each size as soon as it is complete. `load_matcher` receives the `size` of `Matcher`."""
    if options.output_directory:
        options.output_directory.mkdir(parents=True, exist_ok=True)
    requested_sizes: Sequence[int | None] = options.sizes or [None]
    for requested_size in requested_sizes:
        size = requested_size or kind.default_size or PRESETS[options.preset].network_size
        long_side = None if kind.is_size_short_side else size if kind.is_published else requested_size
        method: MatchingMethod = SiftMethod(long_side) if options.use_sift else WamMethod(load_matcher(long_side))
        protocol = make_protocol(kind, size, options.ransac_threshold)
        with show_progress("Matching") as on_progress:
            evaluation = run_evaluation(protocol, method, pairs, options.output_directory, on_progress)
        is_resized = bool(requested_size) or kind.is_published or not options.use_sift
        label = f"{method.label}, size {size}" if requested_size else method.label
        yield SweepResult(evaluation, size if is_resized else None, label)
