"""`wam colmap-import`."""

import time
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any, Literal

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
    print_reconstruction_warnings,
)
from wamcli.cli.shell import format_command
from wamcli.errors import InputError
from wamcli.io.outputs import WORK_DIRECTORY_NAME

if TYPE_CHECKING:
    from wamcli.colmap.reconstruction_inputs import ReconstructionInputs
    from wamcli.colmap.reconstruction_report import ReconstructionReport

EPILOG = """\b
Examples:
  wam colmap-import scene/ --map
  wam colmap-import video-frames/ --pairs sequential --cameras single -o out/
  wam colmap-import scene/ --undistort      # for Gaussian splatting

\b
A rerun reuses every matched pair. Images that cannot be read are reported and
skipped. Exit codes: 0 done; 1 no pair was verified, or no model passed its
check; 2 could not run."""


def _format_mapper_command(inputs: "ReconstructionInputs") -> str:
    arguments: list[Any] = ["colmap", "mapper", "--database_path", inputs.options.database_path]
    arguments += ["--image_path", inputs.images.directory, "--output_path", inputs.options.model_directory.parent]
    if inputs.options.fixes_intrinsics:
        arguments += ["--Mapper.ba_refine_focal_length", 0, "--Mapper.ba_refine_extra_params", 0]
    return format_command(arguments)


def _summarize_report(
    inputs: "ReconstructionInputs", report: "ReconstructionReport", figure_path: Path
) -> dict[str, Any]:
    """Return the result of `--json`, without its `seconds`."""
    from wamcli.colmap.reconstruction_inputs import HLOC_NAME, STATIC_MASKS_NAME, UNDISTORTED_NAME, get_model_name

    model, records, output_directory = report.largest_model, report.assignment.records, inputs.options.output_directory
    has_failed = not model if inputs.options.mapper else not report.inlier_counts
    models = [
        {
            "path": str(output_directory / get_model_name(index)),
            "registered": len(model.names),
            "points": len(model.points),
            "mean_track_length": model.mean_track_length,
            "reprojection_error": model.reprojection_error,
        }
        for index, model in enumerate(report.models)
    ]
    static_masks = {"path": str(output_directory / STATIC_MASKS_NAME), "ratios": report.static_ratios}
    return {
        "database": str(inputs.options.database_path),
        "photos": len(records),
        "cameras": len(report.assignment.cameras),
        "with_gps": sum(record.metadata.gps_position is not None for record in records),
        "left_out": report.skipped,
        "static_masks": static_masks if report.static_ratios else None,
        "stale": report.stale_warnings,
        "pairs_tried": len(report.graph.match_counts),
        "pairs_matched_now": report.new_pair_count,
        "pairs_verified": len(report.graph.edges),
        "pairs_written": len(report.inlier_counts),
        "false_links": report.false_link_names,
        "tracks": report.track_count,
        "weak": report.poorly_connected_names,
        "groups": report.components,
        "model": model and models[0] | {"unregistered": report.unregistered_names},
        "models": models,
        "mapper": report.best_attempt and report.best_attempt.mapper,
        "mappings": len(report.selection.attempts) if report.selection else 0,
        "unregistered": report.unregistered_causes if model else {},
        "undistorted": str(output_directory / UNDISTORTED_NAME) if model and inputs.options.undistorts else None,
        "hloc": str(output_directory / HLOC_NAME) if inputs.options.exports_hloc else None,
        "picture": str(figure_path),
        "next": None if inputs.options.mapper or has_failed else _format_mapper_command(inputs),
        "failure": report.explain_missing_model() if has_failed else None,
    }


def _format_static_masks(masks: Mapping[str, Any] | None) -> str | None:
    if not masks:
        return None
    return f"{fmean(masks['ratios'].values()):.0%} of {len(masks['ratios'])} images, masked by {masks['path']}"


def _format_summary(summary: Mapping[str, Any]) -> str:
    gps = f", {summary['with_gps']} with GPS" if summary["with_gps"] else ""
    link_names = abbreviate_names([" - ".join(pair) for pair in summary["false_links"]])
    lines: list[ReportLine] = [
        ("images", f"{summary['photos']}{gps}; cameras: {summary['cameras']}"),
        ("skipped", f"{len(summary['left_out'])}, listed above" if summary["left_out"] else None),
        ("static", _format_static_masks(summary["static_masks"])),
        ("pairs", "{pairs_verified:,} of {pairs_tried:,} verified; {pairs_written:,} share tracks".format(**summary)),
        ("similar structures", summary["false_links"] and f"removed the links {link_names}; see --keep-links"),
        ("tracks", f"{summary['tracks']:,}"),
        ("poorly connected", abbreviate_names(summary["weak"])),
    ]
    if len(summary["groups"]) > 1:
        for index, names in enumerate(summary["groups"], 1):
            lines.append((f"component {index}", f"{len(names)} images: {abbreviate_names(names)}"))
    lines.append(("database", summary["database"]))
    template = "{path}: {registered} images, {points:,} points, mean track {mean_track_length:.1f}"
    lines += [
        ("model", (template + ", error {reprojection_error:.2f} px").format(**model)) for model in summary["models"]
    ]
    causes = list(summary["unregistered"].items())
    lines += [("unregistered", f"{name}: {cause}") for name, cause in causes[:MAX_LISTED_NAME_COUNT]]
    lines += [
        ("unregistered", abbreviate_names([name for name, _ in causes[MAX_LISTED_NAME_COUNT:]])),
        ("mapper", summary["mapper"]),
    ]
    lines += [("undistorted", summary["undistorted"]), ("hloc", summary["hloc"]), ("figure", summary["picture"])]
    return format_report([*lines, ("next", summary["next"]), ("time", format_duration(summary["seconds"]))])


def _draw_report(figure_path: Path, report: "ReconstructionReport") -> None:
    from wamcli.visualization.scenes import draw_scene

    names = [record.name for record in report.assignment.records]
    match_counts = {pair: report.graph.match_counts[pair] for pair in report.graph.edges}
    flagged_names = {*report.poorly_connected_names, *(report.unregistered_causes if report.models else ())}
    draw_scene(figure_path, names, match_counts, flagged_names, report.largest_model)


@options.expand_matcher_options
def colmap_import(
    scene: Annotated[Path, typer.Argument(metavar="SCENE", help="Images in SCENE/images/, or else in SCENE/.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="The output directory.  [default: SCENE]")
    ] = None,
    map: Annotated[bool, typer.Option("--map", help="Also build the models, in sparse/0, 1, ...")] = False,
    mapper: Annotated[
        Literal["auto", "incremental", "global"] | None, typer.Option(help="Implies --map.  [default: auto]")
    ] = None,
    undistort: Annotated[
        bool, typer.Option("--undistort", help="Add upright JPEGs and a PINHOLE model in undistorted/; implies --map.")
    ] = False,
    pairs: Annotated[
        Literal["auto", "exhaustive", "sequential"],
        typer.Option(help="sequential pairs images in name order, and closes loops."),
    ] = "auto",
    pair_list: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Match only these pairs: two names per line.")
    ] = None,
    exclude: Annotated[Path | None, typer.Option(metavar="FILE", help="Never match or write these pairs.")] = None,
    cameras: Annotated[
        Literal["auto", "single", "per-folder", "per-image"],
        typer.Option(help="Which images share a camera; auto uses EXIF and the matches."),
    ] = "auto",
    camera_model: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", help="Any COLMAP camera model.  [default: SIMPLE_RADIAL; EQUIRECTANGULAR for panoramas]"
        ),
    ] = None,
    camera_params: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="The model's parameters, for all images.")
    ] = None,
    intrinsics: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Lines of NAME MODEL WIDTH HEIGHT PARAMS...")
    ] = None,
    fix_intrinsics: Annotated[
        bool, typer.Option("--fix-intrinsics", help="Do not refine the given intrinsics.")
    ] = False,
    masks: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="a.jpg.png or a.png for a.jpg; 0 is ignored.  [default: SCENE/masks]"),
    ] = None,
    keep_static: Annotated[
        bool, typer.Option("--keep-static", help="Do not mask regions that stay in place, such as a dashboard.")
    ] = False,
    keep_links: Annotated[
        bool, typer.Option("--keep-links", help="Keep pairs that appear to join two similar buildings.")
    ] = False,
    hloc: Annotated[bool, typer.Option("--hloc", help="Also write hloc's files, in hloc/.")] = False,
    ray: options.Ray = None,
    overwrite: options.Overwrite = False,
    matcher_options: options.MatcherOptions = options.DEFAULT_MATCHER_OPTIONS,
    json: options.Json = False,
    quiet: options.Quiet = False,
    verbose: options.Verbose = False,
) -> None:
    """Turn a directory of images into a COLMAP database and model."""
    start_time = time.perf_counter()
    set_verbosity(quiet, verbose)
    if pair_list and pairs != "auto":
        raise InputError("--pair-list and --pairs are mutually exclusive")
    if fix_intrinsics and not (camera_params or intrinsics):
        raise InputError("--fix-intrinsics needs --camera-params or --intrinsics")

    from wamcli.colmap.cameras import CameraOptions
    from wamcli.colmap.pipeline import reconstruct_scene
    from wamcli.colmap.reconstruction_inputs import ReconstructionOptions, load_reconstruction_inputs
    from wamcli.colmap.subprocess_runner import SubprocessRunner
    from wamcli.io.text import parse_numbers
    from wamcli.sfm.options import DoppelgangerOptions, StaticRegionOptions

    params = tuple(parse_numbers(camera_params.split(","), "--camera-params").tolist()) if camera_params else None
    reconstruction_options = ReconstructionOptions(
        scene,
        output or scene,
        CameraOptions(camera_model and camera_model.upper(), cameras, params),
        intrinsics_path=intrinsics,
        fixes_intrinsics=fix_intrinsics,
        mask_directory=masks,
        pair_mode=pairs,
        pair_list_path=pair_list,
        exclude_path=exclude,
        mapper=mapper or ("auto" if map or undistort else None),
        undistorts=undistort,
        exports_hloc=hloc,
        overwrite=overwrite,
        ray_address=ray,
        weights_path=matcher_options.find_weights_path(),
        static_regions=None if keep_static else StaticRegionOptions(),
        doppelgangers=None if keep_links else DoppelgangerOptions(),
    )
    figure_path = reconstruction_options.output_directory / WORK_DIRECTORY_NAME / "report.png"
    with closing(SubprocessRunner(verbose)) as colmap_runner:
        inputs = load_reconstruction_inputs(reconstruction_options, colmap_runner)
        if figure_path.exists():
            options.check_plot_path(figure_path, inputs.paths, overwrite)
        mask_count = sum(record.mask_path is not None for record in inputs.images.records)
        mask_note = f", {mask_count} with masks" if mask_count else ""
        print_note(f"{len(inputs.images.records):,} images in {inputs.images.directory}{mask_note}")
        matcher = matcher_options.load_matcher()
        report = reconstruct_scene(inputs, matcher, colmap_runner, show_progress, print_matching_plan)
    print_reconstruction_warnings(report)
    _draw_report(figure_path, report)
    summary = _summarize_report(inputs, report, figure_path) | {"seconds": time.perf_counter() - start_time}
    if json:
        print_json(summary)
    else:
        print_result(_format_summary(summary))
    if summary["failure"]:
        print_warning(f"no model: {summary['failure']}")
    raise typer.Exit(1 if summary["failure"] else 0)
