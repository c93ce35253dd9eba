import math
from functools import partial

import pytest
import torch

from wamcli.network.checkpoint import load_weights
from wamcli.training import reference_trainer
from wamcli.training.reference_trainer import ReferenceRecipe


@pytest.mark.parametrize(
    ("step", "expected"), [(14_550 // 2, 2e-4), (14_550, 4e-4), (46_000, 4e-4 / (1 + math.cos(3 * math.pi / 20)))]
)
def test_learning_rate_has_the_published_values(step, expected):
    assert ReferenceRecipe().compute_learning_rate(step, 4600) == pytest.approx(expected)


def test_train_keeps_the_last_and_three_best_epochs(wam, megadepth_directory, checkpoint, tmp_path, monkeypatch):
    short_recipe = partial(ReferenceRecipe, pairs_per_scene=2, warmup_pair_count=2)
    monkeypatch.setattr(reference_trainer, "ReferenceRecipe", short_recipe)
    encoder_state = load_weights(checkpoint)[0].backbone.cnn.state_dict()
    torch.save(encoder_state | {"head.weight": torch.zeros(3)}, tmp_path / "nano.ckpt")
    input_flags = "--megadepth", megadepth_directory / "index", "--backbone", tmp_path / "nano.ckpt"
    recipe_flags = "--size", 96, "--batch", 2, "--epochs", 4
    result = wam("train", megadepth_directory, *input_flags, *recipe_flags, "-o", tmp_path / "w.safetensors")
    assert result.code == 0
    assert result.err.count("validation auc 10") == 4
    assert len(list(tmp_path.glob("w.epoch*.safetensors"))) == 3
    network, settings = load_weights(tmp_path / "w.safetensors")
    assert settings.uses_reference_recipe
    torch.testing.assert_close(network.backbone.cnn.state_dict(), encoder_state, atol=0.01, rtol=0)
