import pytest

from tests.training.training_data import write_megadepth_directory, write_training_directory
from wamcli.evaluation.megadepth import read_scene_indices
from wamcli.training.labels import load_labels
from wamcli.training.reference_samples import MegaDepthPairs


@pytest.fixture(scope="session")
def training_directory(tmp_path_factory):
    write_training_directory(directory := tmp_path_factory.mktemp("training"))
    return directory


@pytest.fixture(scope="session")
def label_directory(wam, training_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("labels")
    assert wam("label", training_directory, "-o", directory, "--sift").code == 0
    return directory


@pytest.fixture(scope="session")
def scene_labels(label_directory):
    return load_labels(*label_directory.iterdir())


@pytest.fixture(scope="session")
def megadepth_directory(tmp_path_factory):
    write_megadepth_directory(directory := tmp_path_factory.mktemp("megadepth"))
    return directory


@pytest.fixture(scope="session")
def megadepth_pairs(megadepth_directory):
    index_directory = megadepth_directory / "index"
    list_path = index_directory / "trainvaltest_list/train_list.txt"
    scenes = read_scene_indices(megadepth_directory, list_path, index_directory / "scene_info_0.1_0.7")
    assert scenes[0].pairs.tolist() == [[1, 2], [2, 3]]
    return [MegaDepthPairs(scenes, 96)[0, pair_index] for pair_index in (0, 1)]
