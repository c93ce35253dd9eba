"""The ablations of the context module."""

import numpy as np
import pytest
import torch
from PIL import Image

from tests.helpers import make_texture
from wamcli import Matcher
from wamcli.network.anchor_attention import AnchorCrossAttention
from wamcli.network.architecture import PUBLISHED_ARCHITECTURE
from wamcli.network.checkpoint import WeightSettings, load_weights, save_weights
from wamcli.network.woven_mamba import WovenMamba
from wamcli.training.batches import sample_batch
from wamcli.training.datasets import load_pair_sources
from wamcli.training.initialization import Initialization
from wamcli.training.module import STAGES, TrainingModule, create_random_network
from wamcli.training.optimizer import create_optimizers

ABLATIONS = [
    *("no-woven-mamba", "no-cross-attention", "no-separators", "no-geometry"),
    *("fixed-assignments", "equal-overlap", "summed-scans", "anchors=1", "anchors=9", "window=4", "window=16"),
    *("stages=1", "stages=3"),
]


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("image_directory")
    Image.fromarray(make_texture(0)).save(directory / "0.png")
    return directory


@pytest.mark.parametrize("ablation", ABLATIONS)
def test_ablation_trains_every_parameter_and_is_stored_with_weights(image_directory, ablation, tmp_path):
    torch.manual_seed(0)
    architecture = PUBLISHED_ARCHITECTURE.apply_ablations([ablation])
    training_module = TrainingModule(create_random_network(architecture), WeightSettings())
    batch = sample_batch(np.random.default_rng(0), load_pair_sources(image_directory, None, [])[0], 96, 1, fine=False)
    parameters, losses = training_module.unfreeze(STAGES["context"]), []
    optimizers = create_optimizers(parameters)
    for _ in range(4):
        training_module.zero_grad()
        losses.append(training_module(batch, STAGES["context"])[0])
        losses[-1].backward()
        for optimizer in optimizers:
            optimizer.step()
    assert losses[-1] < 0.95 * losses[0] and all(value.grad is not None for value in parameters.values())
    save_weights(tmp_path / "w.safetensors", training_module.network, WeightSettings())
    assert load_weights(tmp_path / "w.safetensors")[0].architecture == architecture != PUBLISHED_ARCHITECTURE


@pytest.mark.parametrize("ablation", ABLATIONS)
@torch.no_grad()
def test_ablation_changes_context_output(checkpoint, ablation):
    def build_network(architecture):
        network = create_random_network(architecture)
        for parameter in network.wam.parameters():
            parameter.normal_(0, 0.05)
        return network

    cells = torch.randn(2, 1, 12, 9, 256, generator=torch.manual_seed(0))
    full_output, ablated_output = (
        Initialization(checkpoint, ablations).create_network(build_network)[0].wam(*cells, None, None)
        for ablations in ((), [ablation])
    )
    assert not torch.allclose(full_output[0], ablated_output[0], atol=1e-5)


@torch.no_grad()
def test_fixed_assignments_pool_one_quadrant_per_anchor():
    layer = AnchorCrossAttention(8, PUBLISHED_ARCHITECTURE.apply_ablations(["fixed-assignments"]))
    layer.geo_encoder.proj = torch.nn.Identity()
    layer.anchor_proj = torch.nn.Identity()
    x = torch.randn(1, 8, 8, 8)
    quadrants = x.reshape(2, 4, 2, 4, 8).mean((1, 3)).flatten(0, 1)
    torch.testing.assert_close(layer.pool_anchors(x, None).tokens[0, 0, 0, :, :8], quadrants)


@pytest.mark.parametrize(("ablations", "expects_gradient"), [([], True), (["summed-scans"], False)])
def test_woven_mamba_propagates_diagonally_unless_scans_are_summed(ablations, expects_gradient, monkeypatch):
    monkeypatch.setattr("wamcli.network.woven_mamba.SEPARATOR_DELTA_OFFSET", 1e4)  # Resets the state after every line.
    x = torch.randn(1, 9, 9, 256, generator=torch.manual_seed(0), requires_grad=True)
    WovenMamba(256, PUBLISHED_ARCHITECTURE.apply_ablations(ablations))(x, None)[0, 7, 7].sum().backward()
    assert (x.grad[0, 3, 3].abs().max() > 1e-12) == expects_gradient


def test_train_command_with_ablation_writes_usable_weights(wam, image_directory, tmp_path):
    command = (
        "train",
        image_directory,
        "--from",
        "default",
        "--stage",
        "context:0.001",
        "-o",
        tmp_path / "w.safetensors",
        "-q",
    )
    assert wam(*command, "--ablate", "no-anchors").is_input_error("no-anchors", "anchors=N")
    assert wam(*command, "--ablate", "window=7").is_input_error("even window")
    assert wam(*command, "--ablate", "window=12", "--ablate", "no-geometry").code == 0
    matcher = Matcher(tmp_path / "w.safetensors", size=256, device="cpu")
    assert matcher.engine.network.architecture.window_size == 12
    assert matcher.match(make_texture(0)[:, 9:], make_texture(0)[7:]).geometry
