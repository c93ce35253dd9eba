import io
import json
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

import pytest
import torch
from PIL import Image

from tests.helpers import make_parity_tensors, use_torch_threads


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("WAM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("WAM_OFFLINE", "1")
    for name in ("WAM_WEIGHTS", "WAM_DEVICE", "WAM_OUTDOOR_URL"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def two_threads():
    """`make test` gives each process one thread, with which a scene's pairs would never run at once."""
    with use_torch_threads(2):
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A stand-in for the authors' file, with the extra entries that their trainer leaves in it."""
    path = tmp_path_factory.mktemp("weights") / "outdoor.ckpt"
    torch.save({"state_dict": make_parity_tensors(), "epoch": 19, "optimizer_states": [{"state": {}}]}, path)
    return path


@pytest.fixture(scope="session")
def matcher():
    from wamcli import Matcher

    return Matcher(device="cpu")


@pytest.fixture(scope="session")
def stereo():
    from skimage.data import stereo_motorcycle

    return stereo_motorcycle()


@pytest.fixture(scope="session")
def stereo_files(stereo, tmp_path_factory):
    directory = tmp_path_factory.mktemp("stereo")
    paths = directory / "gauche é $x$.PNG", directory / "right.png"
    for path, pixels in zip(paths, stereo, strict=False):
        Image.fromarray(pixels).save(path)
    return paths


@dataclass
class CommandResult:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code < 2, self.err
        return json.loads(self.out)

    def is_input_error(self, *substrings):
        """Exit 2, with one line on stderr that holds all the substrings."""
        lines = self.err.splitlines()
        has_expected_text = all(str(substring) in self.err for substring in substrings) and "unexpected" not in self.err
        return self.code == 2 and not self.out and len(lines) == 1 and has_expected_text


@pytest.fixture(scope="session")
def wam():
    from wamcli.cli.app import main

    def run(*arguments):
        out, err = io.StringIO(), io.StringIO()
        with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return CommandResult(exit_info.value.code or 0, out.getvalue(), err.getvalue())

    return run
