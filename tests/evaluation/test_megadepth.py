import os
import pickle

import numpy as np
import pytest

from tests.training.training_data import make_object_array
from wamcli import InputError
from wamcli.evaluation.megadepth import read_scene_indices


def test_scene_index_rejects_pickled_function_calls(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    (tmp_path / "a.npz").write_bytes(pickle.dumps({"poses": DirectoryCreator()}))
    np.savez(tmp_path / "b.npz", poses=make_object_array(DirectoryCreator()))
    for name in "ab":
        (tmp_path / "list.txt").write_text(name)
        with pytest.raises(InputError, match="mkdir"):
            read_scene_indices(tmp_path, tmp_path / "list.txt", tmp_path)
    assert not (tmp_path / "created").exists()
