"""The command tree, and the conversion of exceptions to messages and exit codes."""

import io
import logging
import sys
import traceback
import warnings
from typing import Annotated

import typer

from wamcli import __version__
from wamcli.cli import bench, colmap_import, evaluate, evaluate_scene, inspect, label, localize, match, train, weights
from wamcli.cli.output import VERBOSITY
from wamcli.errors import InputError, is_out_of_memory
from wamcli.evaluation.dataset_kinds import DATASET_KINDS
from wamcli.process import configure_process

EPILOG = """\b
Examples:
  wam match a.jpg b.jpg --plot matches.png
  wam colmap-import scene/ --map
  wam localize aachen/
  wam eval pose scenes/ --preset fast

\b
Exit codes: 0 success; 1 a negative result, such as a rejected pair;
2 could not run; 130 interrupted."""


def _make_group(summary: str, epilog: str | None = None) -> typer.Typer:
    return typer.Typer(
        help=summary,
        epilog=epilog,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"wam {__version__}")
        raise typer.Exit


def _declare_root_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def build_app() -> typer.Typer:
    app = _make_group("Match images with the WovenAnchor Matcher.", EPILOG)
    app.callback()(_declare_root_options)
    app.command("match", epilog=match.EPILOG)(match.run_match)
    app.command("colmap-import", epilog=colmap_import.EPILOG)(colmap_import.colmap_import)
    app.command("localize", epilog=localize.EPILOG)(localize.localize)
    app.command("inspect", epilog=inspect.EPILOG)(inspect.run_inspect)
    app.command("bench", epilog=bench.EPILOG)(bench.run_bench)
    app.command("weights")(weights.run_weights)
    eval_group = _make_group("Score the matcher against ground truth.")
    for kind in DATASET_KINDS:
        eval_group.command(kind.name, help=kind.summary)(evaluate.make_command(kind))
    eval_group.command("scene")(evaluate_scene.scene)
    app.add_typer(eval_group, name="eval")
    app.command("label", epilog=label.EPILOG)(label.label)
    app.command("train", epilog=train.EPILOG)(train.train)
    return app


def _describe_error(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    if is_out_of_memory(error):
        return "out of memory; close other programs, or try a smaller --size"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return f"unexpected {type(error).__name__}: {error}; run again with -v for the traceback"


def _configure_output() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A redirected stream may be in a legacy code page.
    # The decoders warn about files that `wam` either reads successfully or rejects with an InputError.
    warnings.filterwarnings("ignore", module=r"PIL\.|torch\.(serialization|_weights_only_unpickler)")
    for logger_name in ("PIL", "tifffile", "imagecodecs"):
        logging.getLogger(logger_name).setLevel(logging.CRITICAL)


def main(arguments: list[str] | None = None) -> None:
    configure_process()
    _configure_output()
    try:
        build_app()(arguments, prog_name="wam")
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:  # Python would exit with code 1, which is reserved for a negative result.
        if VERBOSITY.verbose:
            traceback.print_exc()
        print("error:", " ".join(_describe_error(error).splitlines()), file=sys.stderr)
        sys.exit(2)
