"""Parsing of --stage and --minutes. This module imports neither torch nor NumPy, so usage errors are immediate."""

import math
from collections.abc import Sequence

from wamcli.errors import InputError

# Every stage, with its fraction of --minutes in the default schedule.
TIME_FRACTIONS = {"encoder": 0.2, "context": 0.65, "fine": 0.05, "full": 0, "large": 0, "late": 0, "joint": 0.1}


def _parse_stage(specification: str) -> tuple[str, float]:
    name, _, minutes = specification.partition(":")
    try:
        seconds = 60 * float(minutes)
    except ValueError:
        seconds = 0
    if name not in TIME_FRACTIONS or not 0 < seconds < math.inf:
        names = ", ".join(TIME_FRACTIONS)
        raise InputError(f"stage {specification!r}: expected NAME:MINUTES, with positive minutes and one of: {names}")
    return name, seconds


def parse_schedule(specifications: Sequence[str], total_minutes: float) -> list[tuple[str, float]]:
    """Return (stage name, seconds) for each NAME:MINUTES, or the default schedule of `total_minutes` if none."""
    default = [f"{name}:{fraction * total_minutes}" for name, fraction in TIME_FRACTIONS.items() if fraction]
    return [_parse_stage(specification) for specification in specifications or default]
