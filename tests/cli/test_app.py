"""The modules that a command imports."""

import subprocess
import sys

import pytest


def list_imported_modules(arguments, expected_code=0):
    script = "import sys, atexit; atexit.register(lambda: print(*sys.modules))\n"
    script += f"from wamcli.cli.app import main; main({arguments})"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == expected_code, process.stderr
    return set(process.stdout.splitlines()[-1].split())


@pytest.mark.parametrize(
    ("arguments", "expected_code"),
    [
        (["match", "--help"], 0),
        (["eval", "pose", ".", "--threshold", "0"], 2),
        (["bench", "--preset", "unknown"], 2),
    ],
)
def test_help_and_usage_errors_import_no_heavy_module(arguments, expected_code):
    assert not list_imported_modules(arguments, expected_code) & {"torch", "numpy", "cv2", "numba"}


def test_match_does_not_import_pycolmap(stereo_files):
    modules = list_imported_modules(["match", *map(str, stereo_files), "--preset", "fast"])
    assert "torch" in modules
    assert "pycolmap" not in modules
