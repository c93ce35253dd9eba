"""Text that is printed for a shell: command quoting and output encoding."""

import os
import subprocess
import sys

import numpy as np
import pytest

from wamcli.cli.shell import format_command


@pytest.mark.parametrize("seed", range(10))
def test_format_command_round_trips_through_posix_shell(seed):
    rng = np.random.default_rng(seed)
    arguments = ["".join(rng.choice(list("ab /&$'\"`\\!*é%"), 4)) for _ in range(5)]
    command = format_command(["printf", "%s\\n", *arguments], "linux")
    assert subprocess.check_output(["sh", "-c", command], text=True).splitlines() == arguments


def test_format_command_uses_double_quotes_for_cmd_exe():
    arguments = ["colmap", r"C:\scene\database.db", r"C:\R&D\my scene", "D:\\a b\\", "50%x%"]
    assert (
        format_command(arguments, "win32") == r'colmap C:\scene\database.db "C:\R&D\my scene" "D:\a b\\" "50"^%"x"^%""'
    )


def test_redirected_output_escapes_characters_outside_code_page(tmp_path):
    environment = os.environ | {"PYTHONIOENCODING": "cp1252", "WAM_CACHE": str(tmp_path / "写真")}
    (tmp_path / "写真").mkdir()
    (tmp_path / "写真/outdoor.ckpt").touch()
    result = subprocess.run([sys.executable, "-m", "wamcli", "weights"], env=environment, capture_output=True)
    assert result.returncode == 0 and rb"\u5199\u771f" in result.stdout
