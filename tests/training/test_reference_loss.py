import torch

from wamcli.matching.inference import InferenceEngine
from wamcli.network.checkpoint import WeightSettings
from wamcli.training.reference_loss import compute_reference_loss
from wamcli.training.reference_trainer import create_reference_network


def test_reference_loss_decreases_on_a_fixed_batch(megadepth_pairs):
    torch.manual_seed(0)
    engine = InferenceEngine(create_reference_network(None), WeightSettings(), torch.device("cpu"))
    optimizer, history = torch.optim.AdamW(engine.network.parameters(), 1e-3), []
    for _ in range(12):
        optimizer.zero_grad()
        loss, metrics = compute_reference_loss(engine, megadepth_pairs)
        loss.backward()
        optimizer.step()
        history.append(metrics)
    assert history[-1]["coarse_loss"] < 0.8 * history[0]["coarse_loss"]
    assert history[-1]["fine_loss"] < history[0]["fine_loss"]
