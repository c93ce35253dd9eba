"""A callback that follows a pair through the stages of a pipeline, to draw or time them."""

from collections.abc import Callable
from typing import Literal

from wamcli.matching.correspondences import Correspondences

# These names are keys in the JSON output of `wam inspect` and `wam bench`. "consistency" is local affine filtering,
# and "surfaces" is match propagation.
StageName = Literal[
    "reading", "encoder", "coarse", "consistency", "alignment", "fine", "search", "surfaces", "verification"
]
# Called as each stage ends, with its resulting matches in pyramid pixels, or None if it has none.
StageCallback = Callable[[StageName, Correspondences | None], None]


def ignore_stage(_stage: StageName, _matches: Correspondences | None) -> None:
    pass
