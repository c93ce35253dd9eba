import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from wamcli.network.checkpoint import load_weights
from wamcli.network.registry import find_weights
from wamcli.training.datasets import load_pair_sources
from wamcli.training.distributed import DistributedContext
from wamcli.training.module import STAGES
from wamcli.training.trainer import _BatchDataset


@pytest.mark.parametrize(
    ("gradient", "expected"),
    [([3.0, 4], [0.6, 0.8]), ([0.3, 0.4], [0.3, 0.4]), ([np.nan, 1], [0, 0]), ([np.inf, 1], [0, 0])],
)
def test_average_gradients_clips_the_norm_and_zeroes_non_finite_values(gradient, expected):
    parameters = [torch.zeros(1), torch.zeros(1, 1)]
    DistributedContext(torch.device("cpu")).average_gradients(parameters, torch.tensor(gradient), max_grad_norm=1)
    assert [parameter.grad.item() for parameter in parameters] == pytest.approx(expected)


def test_torchrun_counts_the_pairs_of_both_processes(training_directory, label_directory, tmp_path):
    output_path = tmp_path / "w.safetensors"
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    command += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1", "-m", "wamcli", "train"]
    command += [training_directory, "--labels", label_directory, "--from", "default", "--stage", "encoder:0.0001"]
    result = subprocess.run([*command, "--device", "cpu", "--json", "-o", output_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    initial, final = (load_weights(path)[1] for path in (find_weights(None).path, output_path))
    pairs_per_process = STAGES["encoder"].batch_shapes[0][1]
    assert json.loads(result.stdout)["pairs"] == final.pairs_seen == initial.pairs_seen + 2 * pairs_per_process


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_loader_workers_inherit_preloaded_images(training_directory, tmp_path, monkeypatch):
    image_directory = shutil.copytree(training_directory / "unrelated", tmp_path / "images")
    mixture, _ = load_pair_sources(image_directory, None, [])
    mixture.preload(1)
    shutil.rmtree(image_directory)
    monkeypatch.setattr(DistributedContext, "worker_count", 1)
    dataset = _BatchDataset(mixture, STAGES["encoder"], (0,), 1)
    [batch] = DistributedContext(torch.device("cpu")).create_loader(dataset, batch_size=None, sampler=[0])
    assert torch.equal(batch.images[0], dataset[0].images[0])
