"""`wam weights`."""

from typing import TYPE_CHECKING

from wamcli.cli import options
from wamcli.cli.output import print_json, print_result

if TYPE_CHECKING:
    from wamcli.network.registry import NamedWeights


def _make_json_entry(weights: "NamedWeights") -> dict[str, object]:
    return {
        "name": weights.name,
        "path": str(weights.path),
        "source": weights.source,
        "terms": weights.terms,
        "url": weights.url,
        "present": weights.path.is_file(),
    }


def _format_entry(weights: "NamedWeights") -> str:
    if weights.path.is_file():
        location = f"{weights.path} ({weights.path.stat().st_size / 1e6:.1f} MB)"
    else:
        location = f"downloaded on first use, from {weights.url}"
    return f"{weights.name}\n  source  {weights.source}\n  terms   {weights.terms}\n  file    {location}"


def run_weights(json: options.Json = False) -> None:
    """List the names for --weights, with source and terms."""
    from wamcli.network.registry import list_known_weights

    entries = list_known_weights().values()
    if json:
        print_json([_make_json_entry(weights) for weights in entries])
    else:
        print_result("\n".join(map(_format_entry, entries)))
