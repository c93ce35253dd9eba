"""Dynamic batching of concurrent calls to a network stage."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import torch
from torch import Tensor

NetworkStage = Callable[..., Sequence[Tensor]]
MAX_BATCH_SIZE = 4


class Batcher:
    """Wraps `stage` so that concurrent calls with equal input shapes run as one batch.

    No call waits for a batch to fill: the thread that acquires `device_lock` also runs the pending calls.
    """

    def __init__(self, stage: NetworkStage, device_lock: threading.Lock) -> None:
        self._max_batch_size, self._stage, self._device_lock = MAX_BATCH_SIZE, stage, device_lock
        self._pending_calls: dict[Future[Sequence[Tensor]], Sequence[Tensor]] = {}

    def _run_batch(self, current_call: Future[Sequence[Tensor]]) -> None:
        shapes = [tensor.shape for tensor in self._pending_calls[current_call]]
        compatible_calls = [
            call for call, inputs in self._pending_calls.copy().items() if [x.shape for x in inputs] == shapes
        ]
        calls = compatible_calls[: self._max_batch_size]
        try:
            outputs = self._stage(*map(torch.cat, zip(*map(self._pending_calls.__getitem__, calls), strict=True)))
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError) and len(calls) > 1:
                self._max_batch_size = len(calls) // 2
                return
            for call in calls:
                call.set_exception(error)
        else:
            for index, call in enumerate(calls):
                # The copy prevents a cached result from keeping the storage of the entire batch alive.
                call.set_result([output[index : index + 1].clone() for output in outputs])
        for call in calls:
            del self._pending_calls[call]

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        """Run the stage on `inputs` of batch size 1. An out-of-memory error halves the batch size permanently."""
        current_call: Future[Sequence[Tensor]] = Future()
        self._pending_calls[current_call] = inputs
        while not current_call.done():
            with self._device_lock:
                if not current_call.done():
                    self._run_batch(current_call)
        return current_call.result()
