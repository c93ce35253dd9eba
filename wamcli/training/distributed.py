"""Data-parallel training in one process, or in several started by torchrun."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed
from torch.utils.data import DataLoader, Dataset


class DistributedContext:
    def __init__(self, device: torch.device) -> None:
        self.rank, self.world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.uses_gpu = device.type == "cuda"
        uses_local_rank = self.uses_gpu and self.world_size > 1
        self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if uses_local_rank else device

    @property
    def worker_count(self) -> int:
        """Data loader workers. A GPU needs all cores to generate pairs; on the CPU, the network needs them."""
        return min(16, max(1, (os.cpu_count() or 1) // self.world_size - 1)) if self.uses_gpu else 0

    def create_loader[Item](self, dataset: Dataset[Item], **options: Any) -> DataLoader[Item]:
        """Workers fork on Linux. With Python's default start method, each of them would decode the images again."""
        start_method = "fork" if self.worker_count and sys.platform == "linux" else None
        return DataLoader(dataset, num_workers=self.worker_count, multiprocessing_context=start_method, **options)

    @contextmanager
    def join_process_group(self) -> Iterator[None]:
        if self.world_size == 1:
            yield
            return
        distributed.init_process_group("nccl" if self.uses_gpu else "gloo")
        try:
            yield
            distributed.barrier()  # No process exits while rank 0 is still saving.
        finally:
            distributed.destroy_process_group()

    def reduce_mean(self, values: Tensor) -> Tensor:
        """Return the mean of `values` over all processes. `values` is overwritten with their sum."""
        if self.world_size > 1:
            distributed.all_reduce(values)
        return values / self.world_size

    def average_gradients(self, parameters: Sequence[Tensor], flat_gradient: Tensor, max_grad_norm: float) -> None:
        """Average `flat_gradient` over all processes, clip it to `max_grad_norm`, and assign it to `parameters`."""
        flat_gradient = self.reduce_mean(flat_gradient)
        norm = flat_gradient.norm()
        # A non-finite gradient becomes zero, so that one bad batch does not corrupt the weights.
        flat_gradient.mul_(max_grad_norm / norm.clamp(min=max_grad_norm)).masked_fill_(~norm.isfinite(), 0)
        gradients = flat_gradient.split([parameter.numel() for parameter in parameters])
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient.view_as(parameter)


def compute_flat_gradient(loss: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """Return the concatenated gradients of `loss`, with zeros for unused `parameters`."""
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, parameters, materialize_grads=True)])
