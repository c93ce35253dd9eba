"""Running independent jobs on threads."""

from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from itertools import islice

import torch

MAX_THREAD_COUNT = 4  # More would only wait for the GIL, and each holds the tensors of a pair.


def run_in_threads[Job, Result](
    function: Callable[[Job], Result],
    jobs: Iterable[Job],
    on_result: Callable[[Job, Result], None],
    max_thread_count: int = MAX_THREAD_COUNT,
) -> None:
    """Apply `function` to each job, and call `on_result` on the calling thread in order of completion.

    torch's threads are divided among the workers, which uses the cores better than parallelism within each job.
    """
    core_count, pending_jobs = torch.get_num_threads(), iter(jobs)
    thread_count = min(core_count, max_thread_count)
    pool = ThreadPoolExecutor(thread_count, "wam-worker", torch.set_num_threads, (core_count // thread_count,))
    try:
        running = {pool.submit(function, job): job for job in islice(pending_jobs, 2 * thread_count)}
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                on_result(running.pop(future), future.result())
                running |= {pool.submit(function, job): job for job in islice(pending_jobs, 1)}
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(core_count)  # The workers also changed the default for threads that start later.
