"""Dynamic batching of concurrent calls."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from wamcli.kernels.batching import Batcher


def submit_concurrently(batcher, lock, inputs):
    with ThreadPoolExecutor(len(inputs)) as pool, lock:
        calls = [pool.submit(batcher, x) for x in inputs]
        while len(batcher._pending_calls) < len(inputs):
            time.sleep(0.001)
    return calls


@pytest.mark.parametrize(("memory_limit", "expected_batch_sizes"), [(4, [1, 4]), (2, [1, 2, 2]), (1, [1] * 5)])
def test_batcher_groups_equal_shapes_and_halves_batch_when_out_of_memory(memory_limit, expected_batch_sizes):
    lock, batch_sizes = threading.Lock(), []

    def double_input(x):
        if len(x) > memory_limit:
            raise torch.OutOfMemoryError
        batch_sizes.append(len(x))
        return [2 * x]

    inputs = [torch.full((1, 2 + (index == 1)), index) for index in range(5)]
    calls = submit_concurrently(Batcher(double_input, lock), lock, inputs)
    assert all(torch.equal(call.result()[0], 2 * x) for call, x in zip(calls, inputs, strict=True))
    assert sorted(batch_sizes) == expected_batch_sizes


def test_batcher_propagates_error_to_every_call():
    def raise_out_of_memory(_):
        raise torch.OutOfMemoryError

    lock = threading.Lock()
    calls = submit_concurrently(Batcher(raise_out_of_memory, lock), lock, [torch.zeros(1)] * 3)
    assert all(isinstance(call.exception(), torch.OutOfMemoryError) for call in calls)
