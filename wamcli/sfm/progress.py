"""Callbacks through which long stages report to their caller."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

ProgressUpdate = Callable[[int, int], None]  # takes the completed count and the total count
ProgressCallback = Callable[[str], AbstractContextManager[ProgressUpdate]]  # takes the name of a stage


@dataclass(frozen=True)
class MatchingPlan:
    """The pairs that are known before matching starts."""

    pair_count: int
    stored_pair_count: int
    estimated_seconds: float  # for the pairs that are not stored
    may_grow: bool  # whether the results can add further pairs


PlanCallback = Callable[[MatchingPlan], None]


@contextmanager
def ignore_progress(_stage: str) -> Iterator[ProgressUpdate]:
    yield lambda _completed_count, _total_count: None


def ignore_plan(_plan: MatchingPlan) -> None:
    pass
