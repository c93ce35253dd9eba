"""Muon for weight matrices and AdamW for the rest. On this network they converge about twice as fast as AdamW alone."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from wamcli.kernels.precision import has_native_bfloat16


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    muon_learning_rate: float = 2e-3
    muon_weight_decay: float = 0.05
    min_muon_channels: int = 16  # input and output channels; a narrower layer uses AdamW
    adam_learning_rate: float = 2e-3
    adam_betas: tuple[float, float] = (0.9, 0.98)
    warmup_steps: int = 60
    decay_ratio: float = 0.7  # final fraction of a stage, over which the learning rate decays linearly
    min_learning_rate_factor: float = 0.02


OPTIMIZER_OPTIONS = OptimizerOptions()


def _orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Bring the singular values of a batch of wide `matrices` close to 1, by Newton-Schulz iteration."""
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    x = x.bfloat16() if has_native_bfloat16(x.device) else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    """Unlike `torch.optim.Muon`, this accepts convolution kernels and batches the matrices of equal shape."""

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        (group,) = self.param_groups
        entries_by_shape: dict[torch.Size, list[tuple[Tensor, Tensor]]] = {}
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
            momentum.lerp_(parameter.grad, 0.07)
            weight, direction = parameter.flatten(1), parameter.grad.lerp(momentum, 0.93).flatten(1)
            if weight.shape[0] > weight.shape[1]:
                weight, direction = weight.T, direction.T
            entries_by_shape.setdefault(weight.shape, []).append((weight, direction))
        for shape, entries in entries_by_shape.items():
            updates = _orthogonalize_matrices(torch.stack([direction for _, direction in entries]))
            for (weight, _), update in zip(entries, updates, strict=True):
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.add_(update, alpha=-group["lr"] * 0.2 * shape[1] ** 0.5)


def create_optimizers(parameters: dict[str, Tensor]) -> list[torch.optim.Optimizer]:
    """Divide the named `parameters` between a Muon and an AdamW optimizer."""
    options = OPTIMIZER_OPTIONS

    def is_matrix(name: str, parameter: Tensor) -> bool:
        return name.endswith("weight") and parameter.dim() > 1 and min(parameter.shape[:2]) >= options.min_muon_channels

    muon_parameters = [parameter for name, parameter in parameters.items() if is_matrix(name, parameter)]
    adam_parameters = [parameter for name, parameter in parameters.items() if not is_matrix(name, parameter)]
    return [
        Muon(muon_parameters, options.muon_learning_rate, options.muon_weight_decay),
        torch.optim.AdamW(adam_parameters, options.adam_learning_rate, options.adam_betas, weight_decay=0, fused=True),
    ]


def compute_learning_rate_factor(progress: float, step: int) -> float:
    """Return the factor of a warmup-stable-decay schedule. `progress` is the elapsed fraction of the stage."""
    options = OPTIMIZER_OPTIONS
    decay_factor = max(options.min_learning_rate_factor, (1 - progress) / options.decay_ratio)
    return min(1.0, (step + 1) / options.warmup_steps, decay_factor)
