"""`wam localize`."""

import time
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wamcli.cli import options
from wamcli.cli.output import (
    format_duration,
    print_json,
    print_note,
    print_result,
    print_warning,
    set_verbosity,
    show_progress,
)
from wamcli.cli.scene_output import (
    MAX_LISTED_NAME_COUNT,
    ReportLine,
    abbreviate_names,
    format_report,
    print_matching_plan,
)
from wamcli.errors import InputError
from wamcli.io.outputs import WORK_DIRECTORY_NAME

if TYPE_CHECKING:
    from wamcli.localization.batch import BatchInputs, BatchReport

EPILOG = """\b
Examples:
  wam localize aachen/
  wam localize scene/ --queries new-images/
  wam localize scene/ --hold-out 5          # score the map on its own images

\b
The map is built once and stored, and every stage resumes. Results accumulate by
name. --json prints one line per query. Exit codes: 0 some query was localized;
1 none was; 2 could not run."""


def _print_inputs(inputs: "BatchInputs") -> None:
    from wamcli.localization.datasets import find_other_models

    query_set, reference = inputs.query_set, inputs.query_set.reference
    if not inputs.options.model_path and (other_models := find_other_models(reference.model_path)):
        names = abbreviate_names([f"{path.parent.name}/{path.name}" for path in other_models])
        print_note(f"using {reference.model_path}, not {names}; select another with --model {other_models[0]}")
    for message in [*reference.warnings, *(f"skipped {message}" for message in query_set.skipped)]:
        print_warning(message)
    unscored = [name for name in query_set.query_names if name not in query_set.true_poses]
    if query_set.true_poses and unscored:
        print_warning(f"{len(unscored):,} queries have no true pose and are not scored: {abbreviate_names(unscored)}")
    if unpaired := [name for name, ranking in inputs.rankings.items() if not ranking]:
        pairs_path = inputs.options.query_pairs_path
        print_warning(f"{len(unpaired):,} queries have no line in {pairs_path}: {abbreviate_names(unpaired)}")
    mask_count = sum(record.mask_path is not None for record in reference.records)
    mask_note = f" ({mask_count:,} with masks)" if mask_count else ""
    print_note(f"{len(reference.records):,} map images{mask_note}, {len(query_set.queries):,} queries")


def _describe_report(report: "BatchReport", output_directory: Path) -> list[ReportLine]:
    from wamcli.localization.results import POSES_NAME, ROWS_NAME

    summary, failed_rows = report.summary, [row for row in report.rows if row["failure"]]
    lines: list[ReportLine] = [
        ("map", "{map_photos:,} images, {map_points:,} points".format(**summary)),
        ("localized", "{localized:,} of {queries:,}".format(**summary)),
        *(("failed", "{name}: {failure}".format(**row)) for row in failed_rows[:MAX_LISTED_NAME_COUNT]),
    ]
    if len(failed_rows) > MAX_LISTED_NAME_COUNT:
        lines.append(("failed", f"{len(failed_rows) - MAX_LISTED_NAME_COUNT} more, in {ROWS_NAME}"))
    if "recall" in summary:
        recall = " / ".join(f"{value:.1f}" for value in summary["recall"].values())
        lines.append(("recall", f"{recall} % of {summary['scored']} within 0.25, 0.5, 5 m and 2, 5, 10 degrees"))
        if summary["median_position_error"] is not None:
            template = "{median_position_error:.4f} m, {median_rotation_error:.3f} degrees (m: the model's unit)"
            lines.append(("median", template.format(**summary)))
    earlier_count = len(report.poses) - summary["localized"]
    earlier_note = f", with {earlier_count:,} of earlier runs" if earlier_count else ""
    return [*lines, ("poses", f"{output_directory / POSES_NAME}{earlier_note}")]


@options.expand_matcher_options
def localize(
    scene: Annotated[
        Path, typer.Argument(metavar="SCENE", help="Aachen Day-Night; or images/, sparse/0 and queries/.")
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="[default: SCENE/localization]")
    ] = None,
    queries: Annotated[
        list[Path] | None, typer.Option(metavar="PATH", help="A directory, an image or a query list; can be repeated.")
    ] = None,
    model: Annotated[Path | None, typer.Option(metavar="DIR", help="The COLMAP model, if it is elsewhere.")] = None,
    images: Annotated[Path | None, typer.Option(metavar="DIR", help="Its images, if they are elsewhere.")] = None,
    masks: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Their masks.  [default: those that the model was built with]")
    ] = None,
    truth: Annotated[
        Path | None, typer.Option(metavar="FILE", help="True poses.  [default: SCENE/queries/ground_truth.txt]")
    ] = None,
    hold_out: Annotated[
        int | None, typer.Option(metavar="N", min=2, help="Remove every Nth map image, and localize those.")
    ] = None,
    map_pairs: Annotated[Path | None, typer.Option(metavar="FILE", help="hloc's pairs of map images.")] = None,
    query_pairs: Annotated[
        Path | None, typer.Option(metavar="FILE", help="hloc's pairs of query and map image, instead of retrieval.")
    ] = None,
    hloc: Annotated[bool, typer.Option("--hloc", help="Also write what hloc.localize_sfm reads, in hloc/.")] = False,
    ray: options.Ray = None,
    overwrite: options.Overwrite = False,
    matcher_options: options.MatcherOptions = options.DEFAULT_MATCHER_OPTIONS,
    json: options.Json = False,
    quiet: options.Quiet = False,
    verbose: options.Verbose = False,
) -> None:
    """Estimate the poses of new images in a COLMAP model."""
    start_time = time.perf_counter()
    set_verbosity(quiet, verbose)
    if hold_out and (queries or truth):
        raise InputError("--hold-out takes its queries from the model, so it excludes --queries and --truth")

    from wamcli.colmap.subprocess_runner import SubprocessRunner
    from wamcli.localization.batch import BatchOptions, load_batch_inputs, localize_queries
    from wamcli.visualization.scenes import draw_map

    batch_options = BatchOptions(
        scene,
        output or scene / "localization",
        query_paths=queries or (),
        model_path=model,
        image_directory=images,
        mask_directory=masks,
        truth_path=truth,
        hold_out_interval=hold_out,
        map_pairs_path=map_pairs,
        query_pairs_path=query_pairs,
        exports_hloc=hloc,
        overwrite=overwrite,
        ray_address=ray,
        weights_path=matcher_options.find_weights_path(),
    )
    figure_path = batch_options.output_directory / WORK_DIRECTORY_NAME / "map.png"
    with closing(SubprocessRunner(verbose)) as colmap_runner:
        inputs = load_batch_inputs(batch_options, colmap_runner)
        if figure_path.exists():
            options.check_plot_path(figure_path, inputs.paths, overwrite)
        _print_inputs(inputs)
        matcher, on_result = matcher_options.load_matcher(), print_json if json else lambda _row: None
        report = localize_queries(inputs, matcher, colmap_runner, show_progress, print_matching_plan, on_result)
    for message in report.stale_warnings:
        print_warning(message)
    options.check_plot_path(figure_path, inputs.paths, overwrite)  # Again, because localization may have taken hours.
    draw_map(figure_path, report.map_model, report.poses)
    lines = _describe_report(report, batch_options.output_directory)
    lines += [("figure", str(figure_path)), ("time", format_duration(time.perf_counter() - start_time))]
    (print_note if json else print_result)(format_report(lines))
    raise typer.Exit(0 if report.summary["localized"] else 1)
