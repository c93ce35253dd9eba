"""`wam match`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wamcli.cli import options
from wamcli.cli.output import print_json, print_note, print_result, print_warning, set_verbosity
from wamcli.errors import InputError
from wamcli.io.outputs import check_output_file, check_parent_directory

if TYPE_CHECKING:
    from wamcli.matching.matcher import Matcher, Matches

EPILOG = """\b
Examples:
  wam match a.jpg b.jpg
  wam match a.jpg b.jpg -o matches.npz --plot matches.png
  wam match a.jpg b.jpg --preset paper --weights outdoor

\b
Exit codes: 0 a geometry was verified; 1 the pair was rejected (-o and --plot
are still written); 2 could not run."""
_MASK_HELP = "Mask of {}, of the same size: 0 means ignore."
_GEOMETRY_NAMES = {"fundamental": "fundamental matrix", "homography": "homography"}


def _check_output_paths(
    output_path: Path | None, plot_path: Path | None, input_paths: list[Path | None], overwrite: bool
) -> None:
    from wamcli.io.discovery import IMAGE_SUFFIXES

    if output_path:
        if output_path.suffix.lower() in IMAGE_SUFFIXES:
            raise InputError(f"{output_path}: -o writes a NumPy .npz file; use --plot for an image")
        check_output_file(output_path, input_paths, overwrite)
        check_parent_directory(output_path)
    if plot_path:
        options.check_plot_path(plot_path, input_paths, overwrite)
    if output_path and plot_path and output_path.resolve() == plot_path.resolve():
        raise InputError(f"{plot_path}: is given for both -o and --plot")


def _make_json_report(matches: "Matches", matcher: "Matcher", seconds: float) -> dict[str, object]:
    geometry = matches.geometry
    return {
        "matches": len(matches),
        "inliers": int(matches.inliers.sum()),
        "verified": geometry is not None,
        "rejection": matches.rejection,
        "geometry": geometry and geometry.kind,
        "matrix": geometry and geometry.matrix.tolist(),
        "size0": matches.size0,
        "size1": matches.size1,
        "weights": matcher.weights.name,
        "preset": matcher.preset,
        "device": str(matcher.device),
        "seconds": seconds,
    }


def _format_report(matches: "Matches", matcher: "Matcher", seconds: float) -> str:
    geometry = _GEOMETRY_NAMES[matches.geometry.kind] if matches.geometry else f"none verified: {matches.rejection}"
    return (
        f"matches   {len(matches)}\n"
        f"inliers   {matches.inliers.sum()}\n"
        f"geometry  {geometry}\n"
        f"weights   {matcher.weights.name}\n"
        f"time      {seconds:.2f} s ({matcher.preset}, {matcher.device})"
    )


@options.expand_matcher_options
def run_match(
    a: Annotated[Path, typer.Argument(help="First image.")],
    b: Annotated[Path, typer.Argument(help="Second image.")],
    output_path: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write the matches as .npz.")
    ] = None,
    plot_path: Annotated[Path | None, typer.Option("--plot", metavar="FILE", help="Plot the matches.")] = None,
    mask0: Annotated[Path | None, typer.Option(metavar="FILE", help=_MASK_HELP.format("A"))] = None,
    mask1: Annotated[Path | None, typer.Option(metavar="FILE", help=_MASK_HELP.format("B"))] = None,
    overwrite: options.Overwrite = False,
    matcher_options: options.MatcherOptions = options.DEFAULT_MATCHER_OPTIONS,
    json: options.Json = False,
    quiet: options.Quiet = False,
    verbose: options.Verbose = False,
) -> None:
    """Match two images and verify their geometry."""
    from wamcli.io.metadata import describe_unread_pages, read_metadata

    set_verbosity(quiet, verbose)
    metadata_by_path = {path: read_metadata(path) for path in (a, b, mask0, mask1) if path}
    _check_output_paths(output_path, plot_path, [*metadata_by_path, matcher_options.find_weights_path()], overwrite)
    for path, metadata in metadata_by_path.items():
        for description in describe_unread_pages(path, metadata):
            print_warning(f"skipped {description}")
    matcher = matcher_options.load_matcher()
    if verbose:
        print_note(f"{matcher.options} on {matcher.device}, with {matcher.weights.path}")
    start_time = time.perf_counter()
    matches = matcher.match(a, b, mask0, mask1)
    seconds = time.perf_counter() - start_time
    if output_path:
        matches.save(output_path, overwrite)
    if plot_path:
        from wamcli.visualization.matches import draw_matches

        draw_matches(plot_path, (a, b), matches)
    if json:
        print_json(_make_json_report(matches, matcher, seconds))
    else:
        print_result(_format_report(matches, matcher, seconds))
    raise typer.Exit(0 if matches.geometry else 1)
