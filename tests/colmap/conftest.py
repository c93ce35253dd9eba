"""Fixtures of the COLMAP tests."""

from contextlib import closing

import pytest

from wamcli.colmap.subprocess_runner import SubprocessRunner


@pytest.fixture(scope="module")
def colmap_runner():
    with closing(SubprocessRunner()) as colmap_runner:
        yield colmap_runner
