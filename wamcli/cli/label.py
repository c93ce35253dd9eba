"""`wam label`."""

from pathlib import Path
from typing import Annotated

import typer

from wamcli.cli import options
from wamcli.cli.output import print_json, print_note, print_result, print_warning, set_verbosity, show_progress

EPILOG = """\b
Example:
  wam label images/ -o labels/
  wam train images/ --labels labels/ --from default --stage joint:30 -o tuned.safetensors

\b
Scenes that already have labels in the output directory are skipped, unless --overwrite is given.
Exit codes: 0 at least one scene has labels; 1 none could be reconstructed; 2 could not run."""


@options.expand_matcher_options
def label(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="Each directory of images in it is one scene.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Directory for the label files.")],
    only: Annotated[
        list[str] | None, typer.Option(metavar="SUBDIR", help="Label only the scenes under it; repeatable.")
    ] = None,
    sift: Annotated[bool, typer.Option("--sift", help="Match with RootSIFT, which needs no weights.")] = False,
    overwrite: options.Overwrite = False,
    matcher_options: options.MatcherOptions = options.DEFAULT_MATCHER_OPTIONS,
    json: options.Json = False,
    quiet: options.Quiet = False,
    verbose: options.Verbose = False,
) -> None:
    """Reconstruct directories of images, to train on their real pairs."""
    from wamcli.io.discovery import describe_unread_files, find_files
    from wamcli.training.labeling import find_scenes, label_scenes

    set_verbosity(quiet, verbose)
    subdirectories = only or ["."]
    scenes = find_scenes(directory, subdirectories)
    for line in describe_unread_files(path for name in subdirectories for path in find_files(directory / name)):
        print_warning(f"skipped {line}")
    output.mkdir(parents=True, exist_ok=True)
    matcher = None if sift else matcher_options.load_matcher()
    with show_progress("Reconstructing") as update_progress:
        labeled_count = label_scenes(
            directory,
            scenes,
            output,
            matcher,
            overwrite=overwrite,
            verbose=verbose,
            report=lambda name, count: print_note(f"{name}: {count} of {len(scenes[name])} images labeled"),
            update_progress=update_progress,
        )
    if json:
        print_json({"places": len(scenes), "labelled": labeled_count})
    else:
        print_result(f"{labeled_count} of {len(scenes)} scenes have labels in {output}")
    raise typer.Exit(0 if labeled_count else 1)
