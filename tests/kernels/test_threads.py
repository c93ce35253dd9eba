"""Multithreaded execution of kernels, on OpenMP and on the fallback thread pool."""

import threading

import pytest

from tests.helpers import use_torch_threads
from wamcli.kernels import threads


@pytest.fixture(params=["openmp", "thread_pool"])
def three_threads(request, monkeypatch):
    if request.param == "thread_pool":
        monkeypatch.setattr(threads, "_find_openmp_function", lambda _name: None)
    with use_torch_threads(3):
        yield


@pytest.mark.parametrize("job_count", [0, 1, 2, 100])
def test_parallel_for_runs_every_job_once(three_threads, job_count):
    completed_jobs = []
    threads.parallel_for(lambda start, stop, output: output.extend(range(start, stop)), job_count, completed_jobs)
    assert sorted(completed_jobs) == list(range(job_count))


def test_parallel_for_runs_chunks_concurrently(three_threads):
    barrier, arrival_indices = threading.Barrier(3, timeout=30), []
    threads.parallel_for(lambda *_: arrival_indices.append(barrier.wait()), 3)
    assert sorted(arrival_indices) == [0, 1, 2]


@pytest.mark.parametrize("error_type", [MemoryError, KeyboardInterrupt])
def test_parallel_for_propagates_exception_from_chunk(three_threads, error_type):
    def raise_in_last_chunk(_start, stop):
        if stop == 9:
            raise error_type

    with pytest.raises(error_type):
        threads.parallel_for(raise_in_last_chunk, 9)
