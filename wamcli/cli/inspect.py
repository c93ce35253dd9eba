"""`wam inspect`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wamcli.cli import options
from wamcli.cli.output import format_table, print_json, print_result, set_verbosity
from wamcli.errors import InputError

if TYPE_CHECKING:
    import numpy as np

EPILOG = """\b
Example:
  wam inspect a.jpg b.jpg -o figures/ --point 400,250

\b
Exit codes: 0 the figures were written, whether or not the pair is verified;
2 could not run."""


def _parse_point(text: str, image_path: Path, image_size: tuple[int, int]) -> "np.ndarray":
    from wamcli.geometry import is_inside
    from wamcli.io.text import parse_numbers

    point, (width, height) = parse_numbers(text.split(","), "--point"), image_size
    if len(point) != 2 or not is_inside(point, image_size):
        raise InputError(f"--point {text}: expected X,Y within the {width}x{height} pixels of {image_path}")
    return point


@options.expand_matcher_options
def run_inspect(
    a: Annotated[Path, typer.Argument(help="First image.")],
    b: Annotated[Path, typer.Argument(help="Second image.")],
    output_directory: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Directory for the figures.")],
    point: Annotated[
        str | None, typer.Option(metavar="X,Y", help="Pixel of A for the receptive fields.  [default: the center]")
    ] = None,
    overwrite: options.Overwrite = False,
    matcher_options: options.MatcherOptions = options.DEFAULT_MATCHER_OPTIONS,
    json: options.Json = False,
    quiet: options.Quiet = False,
    verbose: options.Verbose = False,
) -> None:
    """Plot a pair's matches by stage, and its activations."""
    from wamcli.io.metadata import read_metadata
    from wamcli.visualization.inspection import find_inspection_figures, write_inspection_figures

    set_verbosity(quiet, verbose)
    size0, _ = (read_metadata(path).size for path in (a, b))  # Either image may be unreadable.
    query_point = _parse_point(point, a, size0) if point else None
    output_directory.mkdir(parents=True, exist_ok=True)
    for path in find_inspection_figures(output_directory):
        options.check_plot_path(path, [a, b, matcher_options.find_weights_path()], overwrite)
    matcher = matcher_options.load_matcher()

    from wamcli.evaluation.inspection import inspect_pair

    inspection = inspect_pair(matcher, (a, b), query_point)
    figure_paths = [str(path) for path in write_inspection_figures(output_directory, inspection, [a.name, b.name])]
    if json:
        print_json(
            {
                "verified": inspection.rejection is None,
                "rejection": inspection.rejection and inspection.rejection.value,
                "steps": [{"step": stage, "matches": len(matches)} for stage, matches in inspection.stages],
                "pictures": figure_paths,
            }
        )
    else:
        table = format_table([[stage, str(len(matches))] for stage, matches in inspection.stages])
        print_result("\n".join([table, inspection.status, *figure_paths]))
