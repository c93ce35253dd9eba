"""Registers `Matcher` as a dense matcher of an installed hloc."""

from typing import Any


def hloc_conf(**settings: Any) -> dict[str, Any]:
    """Register the plug-in, and return a `conf` for `hloc.match_dense.main`. `settings` are passed to `Matcher`."""
    from hloc import matchers

    matchers.__path__.extend(directory for directory in __path__ if directory not in matchers.__path__)
    return {
        "output": "matches-wam",
        "model": {"name": "wam", "settings": settings},
        "preprocessing": {"grayscale": False, "resize_max": 1600, "dfactor": 1},
        "max_error": 2,
        "cell_size": 2,
    }
