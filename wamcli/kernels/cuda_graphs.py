"""Capture and replay of a network stage as CUDA graphs, one per recurring input shape."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from wamcli.kernels.batching import NetworkStage

MAX_GRAPH_COUNT = 8
WARMUP_CALL_COUNT = 3  # Eager calls per shape before its capture, which requires warmed-up kernels.


class CudaGraphCache:
    """Wraps `stage`; not thread-safe. All graphs use one memory pool, so outputs are valid only until the next call."""

    def __init__(self, stage: NetworkStage) -> None:
        self._stage, self._call_counts = stage, Counter[tuple[torch.Size, ...]]()
        self._graphs: dict[tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, list[Tensor], Sequence[Tensor]]] = {}
        self._memory_pool: Any = None

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self._graphs:
            self._call_counts[shapes] += 1
            if (
                not inputs[0].is_cuda
                or self._call_counts[shapes] <= WARMUP_CALL_COUNT
                or len(self._graphs) >= MAX_GRAPH_COUNT
            ):
                return self._stage(*inputs)
            graph, static_inputs = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in inputs]
            with torch.cuda.graph(graph, self._memory_pool, torch.cuda.Stream(), capture_error_mode="thread_local"):
                outputs = self._stage(*static_inputs)
            self._graphs[shapes], self._memory_pool = (graph, static_inputs, outputs), graph.pool()
        graph, static_inputs, outputs = self._graphs[shapes]
        for static_input, tensor in zip(static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        graph.replay()
        return outputs
