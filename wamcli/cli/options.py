"""The options common to the commands, and loading the matcher that they specify."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wamcli.cli.output import print_note, show_progress
from wamcli.errors import InputError
from wamcli.io.outputs import check_output_file, check_parent_directory
from wamcli.matching.options import PRESETS, FilterName, PresetName

if TYPE_CHECKING:
    from wamcli.matching.matcher import Matcher

_DEFAULT_SIZES = ", ".join(f"{name} {preset.network_size}" for name, preset in PRESETS.items())
_PLOT_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".pdf", ".svg")

Preset = Annotated[
    PresetName, typer.Option(help="Trade-off of speed and accuracy; paper is the unmodified published pipeline.")
]
Size = Annotated[
    int | None,
    typer.Option(metavar="N", help=f"Long side of the network's input, in pixels.  [default: {_DEFAULT_SIZES}]"),
]
Weights = Annotated[
    str | None,
    typer.Option(
        metavar="NAME|FILE",
        envvar="WAM_WEIGHTS",
        help="A name from `wam weights`, or a file.  [default: the bundled weights]",
    ),
]
Filter = Annotated[FilterName | None, typer.Option(help="Filter on the coarse matches.  [default: the preset's]")]
Device = Annotated[str, typer.Option(metavar="D", envvar="WAM_DEVICE", help="auto, cpu, cuda or cuda:N.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace outputs that wam did not write, or that were modified.")
]
Ray = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Match pairs on this Ray cluster.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on stdout.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print no notes or progress on stderr.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Print details, and tracebacks of errors.")]


def check_plot_path(path: Path, input_paths: Iterable[Path | None], overwrite: bool) -> None:
    """Raise InputError unless `path` has the suffix of a plot format and may be written."""
    from wamcli.io.discovery import is_unmodified_figure

    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise InputError(f"{path}: --plot expects one of the suffixes {', '.join(_PLOT_SUFFIXES)}")
    check_parent_directory(path)
    check_output_file(path, input_paths, overwrite, is_unmodified_figure)


def fetch_weights(name_or_path: str | None) -> Path:
    """Return the path of the weights. If they must be downloaded, show their URL, their terms and the progress."""
    from wamcli.network.registry import check_download_allowed, download_weights, find_weights

    weights = find_weights(name_or_path)
    if weights.url and not weights.path.exists():
        check_download_allowed(weights)
        print_note(f"Downloading {weights.url}\nTerms: {weights.terms}")
        with show_progress("Downloading") as on_progress:
            download_weights(weights, on_progress)
    return weights.path


@dataclass(frozen=True)
class MatcherOptions:
    """The options of every command that matches; see `expand_matcher_options`."""

    preset: Preset = "balanced"
    size: Size = None
    weights: Weights = None
    filter: Filter = None
    device: Device = "auto"

    def find_weights_path(self) -> Path:
        from wamcli.network.registry import find_weights

        return find_weights(self.weights).path

    def load_matcher(self) -> "Matcher":
        fetch_weights(self.weights)

        from wamcli.kernels.jit import register_compile_callback
        from wamcli.matching.matcher import Matcher

        register_compile_callback(lambda: print_note("Compiling the CPU kernels; later runs reuse them."))
        return Matcher(self.weights, self.preset, self.size, self.filter, self.device)


DEFAULT_MATCHER_OPTIONS = MatcherOptions()


def expand_matcher_options(command: Callable[..., None]) -> Callable[..., None]:
    """Expose the parameter `matcher_options` of `command` to Typer as one option for each field.

    The parameter's default supplies the options' defaults. A field that `command` declares itself is skipped.
    """
    signature = inspect.signature(command)
    defaults = signature.parameters["matcher_options"].default
    field_parameters = [
        field.replace(default=getattr(defaults, name))
        for name, field in inspect.signature(MatcherOptions).parameters.items()
        if name not in signature.parameters
    ]

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        values = {parameter.name: arguments.pop(parameter.name) for parameter in field_parameters}
        command(**arguments, matcher_options=replace(defaults, **values))

    parameters = list(signature.parameters.values())
    index = list(signature.parameters).index("matcher_options")
    parameters[index : index + 1] = field_parameters
    run_command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command
