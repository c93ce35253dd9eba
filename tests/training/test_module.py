import numpy as np
import pytest
import torch

from wamcli.network.checkpoint import WeightSettings
from wamcli.training.batches import sample_batch
from wamcli.training.datasets import load_pair_sources
from wamcli.training.module import STAGES, TrainingModule, create_random_network
from wamcli.training.optimizer import create_optimizers
from wamcli.training.schedule import TIME_FRACTIONS


def test_schedule_parser_accepts_exactly_the_defined_stages():
    assert TIME_FRACTIONS.keys() == STAGES.keys()


@pytest.mark.parametrize("stage_name", STAGES)
def test_stage_reduces_the_loss_and_updates_exactly_its_parameters(training_directory, stage_name):
    torch.manual_seed(0)
    module = TrainingModule(create_random_network(), WeightSettings())
    initial = {name: parameter.clone() for name, parameter in module.named_parameters()}
    batch = sample_batch(np.random.default_rng(0), load_pair_sources(training_directory, None, [])[0], 96, 2, fine=True)
    trainable, losses = module.unfreeze(STAGES[stage_name]), []
    optimizers = create_optimizers(trainable)
    for _ in range(6):
        module.zero_grad()
        losses.append(module(batch, STAGES[stage_name])[0])
        losses[-1].backward()
        for optimizer in optimizers:
            optimizer.step()
    assert losses[-1] < 0.95 * losses[0]
    updated_names = {name for name, parameter in module.named_parameters() if not torch.equal(parameter, initial[name])}
    assert updated_names == (initial if stage_name in ("full", "large", "joint") else trainable).keys()
