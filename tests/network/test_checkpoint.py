"""Reading and writing weights files."""

import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from scripts import mean_weights
from tests.helpers import PARITY_DIRECTORY, make_parity_tensors
from wamcli import InputError
from wamcli.network.checkpoint import WeightSettings, load_weights, save_weights
from wamcli.network.registry import find_weights

MATCH_ARGUMENTS = (
    "match",
    PARITY_DIRECTORY / "case_a_0.png",
    PARITY_DIRECTORY / "case_a_1.png",
    "--preset",
    "paper",
    "--size",
    96,
)


def test_bundled_weights_are_small_complete_and_trained_in_every_stage():
    path = find_weights(None).path
    assert path.stat().st_size < 12e6
    assert load_file(path).keys() == make_parity_tensors().keys()
    assert load_weights(path)[1].stage_core_hours.keys() >= {"encoder", "context", "fine", "joint"}


def test_save_weights_round_trips_tensors_and_settings(checkpoint, tmp_path):
    network, settings = load_weights(checkpoint)
    assert settings == WeightSettings()
    expected_settings = WeightSettings(
        coarse_threshold=0.03,
        fine_threshold=0.2,
        cosine_scale=25.0,
        no_match_score=11.0,
        encoder_matches=True,
        stage_core_hours={"encoder": 1.5},
        pairs_seen=7,
    )
    save_weights(tmp_path / "w.safetensors", network, expected_settings)
    loaded_network, settings = load_weights(tmp_path / "w.safetensors")
    assert settings == expected_settings
    torch.testing.assert_close(loaded_network.state_dict(), network.state_dict(), atol=1e-4, rtol=1e-3)


def test_mean_weights_averages_scores_and_keeps_latest_history(checkpoint, tmp_path):
    network, _ = load_weights(checkpoint)
    paths = [tmp_path / f"{name}.safetensors" for name in ("mean", "earlier", "latest")]
    for path, value, pair_count in ((paths[1], 1.0, 5), (paths[2], 3.0, 9)):
        network.load_state_dict({name: torch.full_like(tensor, value) for name, tensor in network.state_dict().items()})
        save_weights(
            path, network, WeightSettings(cosine_scale=10 * value, no_match_score=value, pairs_seen=pair_count)
        )
    mean_weights.main(*paths)
    network, settings = load_weights(paths[0])
    assert settings == WeightSettings(cosine_scale=20, no_match_score=2, pairs_seen=9)
    assert all((tensor == 2).all() for tensor in network.state_dict().values())


@pytest.mark.parametrize("defect", ["missing", "extra", "shape", "nan", "newer"])
def test_load_weights_rejects_invalid_file(tmp_path, defect):
    tensors, name = make_parity_tensors(), "matcher.backbone.lin_4.bias"
    original = tensors.pop(name)
    tensors |= {
        "missing": {},
        "extra": {name: original, "matcher.more": original.clone()},
        "shape": {name: original[:5]},
        "nan": {name: original * float("nan")},
        "newer": {name: original},
    }[defect]
    save_file(tensors, tmp_path / "w.safetensors", {"wam_format": "2" if defect == "newer" else "1"})
    with pytest.raises(InputError, match=r"w\.safetensors: .*(differ|NaN|newer)"):
        load_weights(tmp_path / "w.safetensors")


def test_checkpoint_loading_does_not_execute_code(wam, tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": make_parity_tensors(), "hook": DirectoryCreator()}, tmp_path / "w.ckpt")
    assert wam(*MATCH_ARGUMENTS, "--weights", tmp_path / "w.ckpt").is_input_error("w.ckpt")
    assert not (tmp_path / "ran").exists()
