"""Detecting failed writes of a model."""

import subprocess
import sys
from pathlib import Path

import pytest

WRITE_MODEL_WITH_SIZE_LIMIT = """
import resource, sys, pycolmap
from pathlib import Path
from wamcli.colmap.model_writing import write_reconstruction
model = pycolmap.Reconstruction(sys.argv[1])
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[3]),) * 2)
write_reconstruction(model, Path(sys.argv[2]))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="requires RLIMIT_FSIZE")
@pytest.mark.parametrize("byte_limit", [10, 20_000, 34_000])
def test_write_reconstruction_detects_incomplete_write(tmp_path, byte_limit):
    model_directory = Path(__file__).parents[1] / "formats/v1/scene/sparse/0"
    command = [sys.executable, "-c", WRITE_MODEL_WITH_SIZE_LIMIT, model_directory, tmp_path, str(byte_limit)]
    assert "check the free disk space" in subprocess.run(command, capture_output=True, text=True).stderr
