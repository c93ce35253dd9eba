"""Image matching with the WovenAnchor Matcher. Most names load on first use, so importing does not load torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wamcli.errors import InputError
from wamcli.process import configure_process

if TYPE_CHECKING:
    from wamcli.colmap.cameras import Camera
    from wamcli.colmap.hloc_plugin import hloc_conf
    from wamcli.localization.localizer import Localization, Localizer
    from wamcli.matching.matcher import Matcher, Matches

__version__ = "0.1.0"
__all__ = ["Camera", "InputError", "Localization", "Localizer", "Matcher", "Matches", "configure_process", "hloc_conf"]
_MODULES_BY_NAME = {
    "Camera": "colmap.cameras",
    "Localization": "localization.localizer",
    "Localizer": "localization.localizer",
    "Matcher": "matching.matcher",
    "Matches": "matching.matcher",
    "hloc_conf": "colmap.hloc_plugin",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES_BY_NAME:
        return getattr(import_module(f"wamcli.{_MODULES_BY_NAME[name]}"), name)
    raise AttributeError(f"module 'wamcli' has no attribute {name!r}")
