"""`wam bench`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, get_args

import typer

from wamcli.cli import options
from wamcli.cli.output import format_table, print_json, print_result, set_verbosity, show_progress
from wamcli.errors import InputError
from wamcli.matching.options import PRESETS

if TYPE_CHECKING:
    from wamcli.evaluation.benchmark import Timing

EPILOG = """\b
Examples:
  wam bench
  wam bench a.jpg b.jpg --preset paper --preset balanced --size 832 --peer EfficientLoFTR

\b
The baselines are RootSIFT and, if kornia is installed, the networks of
EfficientLoFTR and LoFTR with random weights. They run at --size, or else at
832 pixels."""


def _check_choices(flag: str, values: Sequence[str] | None, choices: Sequence[str]) -> None:
    if invalid_values := set(values or ()) - set(choices):
        raise InputError(f"{flag} {min(invalid_values)}: is not available; use one of {', '.join(choices)}")


def _format_timings(timings: Sequence["Timing"]) -> str:
    from wamcli.matching.stages import StageName

    rows = [["milliseconds", *(timing.name for timing in timings)]]
    for stage in get_args(StageName):
        durations = [timing.stage_seconds.get(stage) for timing in timings]
        rows.append([stage, *("" if seconds is None else f"{1000 * seconds:.0f}" for seconds in durations)])
    rows += [
        ["all", *(f"{1000 * timing.seconds:.0f}" for timing in timings)],
        ["peak memory, GiB", *(f"{timing.peak_memory_bytes / 2**30:.2f}" for timing in timings)],
        ["precision", *(timing.precision for timing in timings)],
        ["GFLOP", *(f"{timing.flop_count / 1e9:.0f}" if timing.flop_count else "" for timing in timings)],
        ["device peak, GFLOP/s", *(f"{timing.peak_flops_per_second / 1e9:.0f}" for timing in timings)],
        ["utilization", *(f"{timing.utilization:.0%}" if timing.flop_count else "" for timing in timings)],
    ]
    return format_table([row for row in rows if any(row[1:])])


@options.expand_matcher_options
def run_bench(
    images: Annotated[
        list[Path] | None, typer.Argument(metavar="[A B]", help="Two images.  [default: an easy pair of 640x480]")
    ] = None,
    preset: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Can be repeated.  [default: all]")] = None,
    baseline_names: Annotated[
        list[str] | None,
        typer.Option("--peer", metavar="NAME", help="A baseline, or none; can be repeated.  [default: all installed]"),
    ] = None,
    round_count: Annotated[int, typer.Option("--rounds", min=1, help="Timed rounds, after one warm-up round.")] = 3,
    matcher_options: options.MatcherOptions = options.DEFAULT_MATCHER_OPTIONS,
    json: options.Json = False,
    quiet: options.Quiet = False,
    verbose: options.Verbose = False,
) -> None:
    """Time each preset by stage, and the installed baselines."""
    set_verbosity(quiet, verbose)
    if images and len(images) != 2:
        raise InputError(f"expected two images or none, got {len(images)}")
    _check_choices("--preset", preset, [*PRESETS])

    from wamcli.evaluation.baselines import list_installed_baselines
    from wamcli.evaluation.benchmark import run_benchmark
    from wamcli.evaluation.timing import BenchmarkOptions

    installed_baselines = list_installed_baselines()
    _check_choices("--peer", baseline_names, [*installed_baselines, "none"])
    options.fetch_weights(matcher_options.weights)
    names = [name for name in [*(preset or PRESETS), *(baseline_names or installed_baselines)] if name != "none"]
    benchmark_options = BenchmarkOptions(
        size=matcher_options.size,
        weights=matcher_options.weights,
        filter=matcher_options.filter,
        device=matcher_options.device,
        round_count=round_count,
        verbose=verbose,
    )
    with show_progress("Timing") as on_progress:
        timings = run_benchmark(names, (images[0], images[1]) if images else None, benchmark_options, on_progress)
    if json:
        print_json([timing.to_json() for timing in timings])
    else:
        print_result(_format_timings(timings))
