"""Running jobs on threads."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import torch

from wamcli.sfm.threads import run_in_threads


def test_run_in_threads_divides_torch_threads_among_workers_only(two_threads):
    barrier, results, caller_thread_counts = Barrier(2, timeout=30), {}, set()

    def square(job):
        barrier.wait()
        return job * job, torch.get_num_threads()

    def collect_result(job, result):
        results[job] = result
        caller_thread_counts.add(torch.get_num_threads())

    run_in_threads(square, range(10), collect_result)
    assert results == {job: (job * job, 1) for job in range(10)} and caller_thread_counts == {2}
    with ThreadPoolExecutor(1) as pool:
        assert torch.get_num_threads() == pool.submit(torch.get_num_threads).result() == 2
