"""`wam eval scene`."""

import tempfile
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wamcli.cli import options
from wamcli.cli.output import print_json, print_result, set_verbosity, show_progress
from wamcli.cli.scene_output import format_report, print_matching_plan, print_reconstruction_warnings
from wamcli.errors import InputError

if TYPE_CHECKING:
    from wamcli.colmap.model import SparseModel
    from wamcli.colmap.subprocess_runner import SubprocessRunner

_PROTOCOL = "relative poses of all pairs of the reference's images; an unregistered image fails all its pairs"


def _reconstruct_largest_model(
    scene_directory: Path, matcher_options: options.MatcherOptions, colmap_runner: "SubprocessRunner"
) -> "SparseModel | None":
    from wamcli.colmap.pipeline import reconstruct_scene
    from wamcli.colmap.reconstruction_inputs import ReconstructionOptions, load_reconstruction_inputs

    with tempfile.TemporaryDirectory() as output_directory:
        reconstruction_options = ReconstructionOptions(scene_directory, Path(output_directory), mapper="auto")
        inputs = load_reconstruction_inputs(reconstruction_options, colmap_runner)
        matcher = matcher_options.load_matcher()
        report = reconstruct_scene(inputs, matcher, colmap_runner, show_progress, print_matching_plan)
    print_reconstruction_warnings(report)
    return report.largest_model


@options.expand_matcher_options
def scene(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="Images in images/, and true poses in reference/.")],
    model: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Score this COLMAP model.  [default: reconstruct the images]")
    ] = None,
    matcher_options: options.MatcherOptions = options.DEFAULT_MATCHER_OPTIONS,
    json: options.Json = False,
    quiet: options.Quiet = False,
    verbose: options.Verbose = False,
) -> None:
    """Pose AUC of a whole model, over all pairs of images."""
    from wamcli.colmap.model import read_model
    from wamcli.colmap.subprocess_runner import SubprocessRunner
    from wamcli.evaluation.metrics import compute_auc
    from wamcli.evaluation.pose import AUC_THRESHOLDS_DEGREES
    from wamcli.evaluation.scene import compute_scene_errors

    set_verbosity(quiet, verbose)
    with closing(SubprocessRunner(verbose)) as colmap_runner:
        reference = colmap_runner.call(read_model, directory / "reference")
        if len(reference.names) < 2:
            raise InputError(f"{directory / 'reference'}: has fewer than 2 images")
        estimate = (
            colmap_runner.call(read_model, model)
            if model
            else _reconstruct_largest_model(directory, matcher_options, colmap_runner)
        )
    errors = compute_scene_errors(estimate, reference)
    statistics = {
        "registered": len(set(estimate.names) & set(reference.names)) if estimate else 0,
        "points": len(estimate.points) if estimate else 0,
        "mean_track_length": estimate and estimate.mean_track_length,
        "reprojection_error": estimate and estimate.reprojection_error,
    }
    aucs = {str(threshold): compute_auc(errors, threshold) for threshold in AUC_THRESHOLDS_DEGREES}
    if json:
        print_json({"photos": len(reference.names), **statistics, "auc": aucs, "protocol": _PROTOCOL})
        return
    rows = {"images": len(reference.names), **statistics, **{f"AUC@{key}": auc for key, auc in aucs.items()}}
    print_result(format_report([(key.replace("_", " "), str(round(value or 0, 2))) for key, value in rows.items()]))
    print_result(f"\nProtocol: {_PROTOCOL}")
