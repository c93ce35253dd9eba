"""The registry of named weights: those bundled with `wam`, and the authors' checkpoint, downloaded on first use."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from wamcli.errors import InputError

_LOGGER = logging.getLogger(__name__)
DEFAULT_WEIGHTS_NAME = "default"
DownloadProgress = Callable[[int, int], None]  # Receives the downloaded and total byte counts (0 if unknown).


@dataclass(frozen=True)
class NamedWeights:
    """A weights file with its provenance and license terms. With a `url`, `path` is the download destination."""

    name: str
    path: Path
    source: str
    terms: str
    url: str | None = None


def _get_bundled_path(file_name: str) -> Path:
    """The weights directory is inside the package in a wheel, and next to the package in a checkout."""
    package_directory = Path(__file__).parents[1]
    parent_directory = package_directory if (package_directory / "weights").is_dir() else package_directory.parent
    return parent_directory / "weights" / file_name


def list_known_weights() -> dict[str, NamedWeights]:
    cache_directory = Path(
        os.environ.get("WAM_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "wam")
    )
    entries = [
        NamedWeights(
            DEFAULT_WEIGHTS_NAME,
            _get_bundled_path("wam.safetensors"),
            "trained by the wam project; ships with the package",
            "trained on research images of mixed terms, some non-commercial; see weights/README.md",
        ),
        NamedWeights(
            "outdoor",
            cache_directory / "outdoor.ckpt",
            "the WovenAnchor Matcher's authors, trained on MegaDepth (arXiv 2610.30799)",
            "CC BY-NC 4.0: credit the authors; no commercial use",
            os.environ.get("WAM_OUTDOOR_URL")
            or "https://github.com/mmaiLab/WovenAnchorMatcher/releases/download/v1.0/outdoor.ckpt",
        ),
    ]
    return {entry.name: entry for entry in entries}


def find_weights(name_or_path: str | os.PathLike[str] | None) -> NamedWeights:
    """Resolve a registered name or a file path. None selects the bundled weights."""
    known_weights = list_known_weights()
    if name_or_path is None or (isinstance(name_or_path, str) and name_or_path in known_weights):
        return known_weights[name_or_path or DEFAULT_WEIGHTS_NAME]
    path = Path(name_or_path)
    if not path.is_file():
        raise InputError(f"{path}: no such weights; expected a file path or one of: {', '.join(known_weights)}")
    return NamedWeights(str(path), path, "a local file", "unknown")


def check_download_allowed(weights: NamedWeights) -> None:
    """Raise InputError if WAM_OFFLINE forbids downloads."""
    if os.environ.get("WAM_OFFLINE", "").strip().lower() not in ("", "0", "false", "no", "off"):
        raise InputError(f"{weights.name}: WAM_OFFLINE forbids the download; save {weights.url} as {weights.path}")


def download_weights(weights: NamedWeights, progress: DownloadProgress | None = None) -> None:
    """Download `weights` unless the file exists. No checksum is published, so the file is kept only if it loads.

    Without `progress`, the URL and the license terms are logged as a warning. A caller that passes `progress` must
    show them itself.
    """
    if weights.url is None or weights.path.exists():
        return
    check_download_allowed(weights)
    if progress is None:
        _LOGGER.warning("Downloading the %s weights from %s. Terms: %s", weights.name, weights.url, weights.terms)
    hint = f"save {weights.url} as {weights.path}"
    import requests

    from wamcli.io.files import replace_atomically
    from wamcli.network.checkpoint import load_weights

    try:
        weights.path.parent.mkdir(parents=True, exist_ok=True)
        with (
            requests.get(weights.url, stream=True, timeout=30) as response,
            replace_atomically(weights.path) as temporary_path,
        ):
            response.raise_for_status()
            with temporary_path.open("wb") as file:
                for chunk in response.iter_content(1 << 18):
                    file.write(chunk)
                    if progress:
                        progress(file.tell(), int(response.headers.get("content-length", 0)))
            load_weights(temporary_path)
    except InputError as error:
        raise InputError(f"{weights.name}: the download is not a checkpoint of this model; {hint}") from error
    except OSError as error:
        raise InputError(
            f"{weights.name}: the download failed ({error.strerror or type(error).__name__}); try again, or {hint}"
        ) from error
