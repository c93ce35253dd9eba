"""The signature that identifies an unmodified output file."""

import os
from xml.etree import ElementTree
from zipfile import ZipFile

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from wamcli.io.files import append_signature, has_valid_signature, replace_atomically
from wamcli.io.npz import read_npz, write_signed_npz
from wamcli.visualization.saving import save_figure


@pytest.mark.parametrize("seed", range(20))
def test_signature_is_invalid_after_any_edit(tmp_path, seed):
    rng, path = np.random.default_rng(seed), tmp_path / "file"
    content = append_signature(rng.bytes(int(rng.integers(200))))
    index = int(rng.integers(len(content)))
    flipped = content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]
    for variant in (content, flipped, content[:index], content + b"\n", b"\n" + content):
        path.write_bytes(variant)
        assert has_valid_signature(path) == (variant == content)


def test_signature_preserves_file_format_validity(tmp_path):
    figure = Figure(figsize=(1, 1), dpi=50)
    figure.text(0, 0, os.fsdecode(b"caf\xe9.jpg"))  # a name that is not UTF-8
    for suffix in ("png", "JPG", "webp", "svg", "pdf"):
        save_figure(tmp_path / f"a.{suffix}", figure)
    for suffix in ("png", "JPG", "webp"):
        assert np.array(Image.open(tmp_path / f"a.{suffix}")).shape[:2] == (50, 50)
    assert ElementTree.parse(tmp_path / "a.svg").getroot().tag.endswith("svg")
    assert b"%%EOF" in (tmp_path / "a.pdf").read_bytes()[-1024:]
    write_signed_npz(tmp_path / "a.npz", {"x": np.arange(5)})
    assert ZipFile(tmp_path / "a.npz").comment.startswith(b"\n<!-- wam")
    assert read_npz(tmp_path / "a.npz", "x")["x"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("is_locked", [False, True])
def test_replace_atomically_preserves_file_on_error(tmp_path, is_locked):
    (path := tmp_path / "a.db").write_text("old")
    with pytest.raises(KeyboardInterrupt), replace_atomically(path, is_locked) as temporary_path:
        temporary_path.write_text("new")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_replace_atomically_deletes_stale_temporary_file_if_locked(tmp_path):
    (tmp_path / ".a.db.wam-new").write_text("stale")
    with replace_atomically(path := tmp_path / "a.db", is_locked=True) as temporary_path:
        assert not temporary_path.exists()
        temporary_path.write_text("new")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "new"
