import pytest

from wamcli import InputError
from wamcli.training.datasets import load_pair_sources
from wamcli.training.posed_scene import PosedScene


def test_held_out_directory_is_used_only_for_validation(training_directory, label_directory):
    training, validation = load_pair_sources(training_directory, label_directory, ["room é"])
    assert not any(isinstance(source, PosedScene) for source in training.sources)
    assert not any("room é" in path.parts for path in training.sources[0].paths)
    assert any(isinstance(source, PosedScene) for source in validation.sources)


def test_unknown_held_out_name_is_rejected(training_directory, label_directory):
    with pytest.raises(InputError, match="romm"):
        load_pair_sources(training_directory, label_directory, ["romm"])
