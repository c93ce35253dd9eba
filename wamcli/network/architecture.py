"""The components and sizes of the context module, which the paper's ablations vary."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from wamcli.errors import InputError
from wamcli.network.stored_fields import deserialize_fields, serialize_fields


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The defaults describe the published model.

    The keys name the fields in weight metadata and, with hyphens for underscores, in `--ablate` values.
    """

    woven_mamba: bool = field(default=True, metadata={"key": "woven_mamba"})
    cross_attention: bool = field(default=True, metadata={"key": "cross_attention"})
    separators: bool = field(default=True, metadata={"key": "separators"})  # state decay between scan lines
    geometry_encoding: bool = field(default=True, metadata={"key": "geometry"})  # anchor centroids and covariances
    fixed_assignments: bool = field(default=False, metadata={"key": "fixed_assignments"})  # one anchor per quadrant
    equal_overlap: bool = field(default=False, metadata={"key": "equal_overlap"})  # blend windows uniformly
    summed_scans: bool = field(default=False, metadata={"key": "summed_scans"})  # add the scans, do not chain them
    anchor_count: int = field(default=4, metadata={"key": "anchors"})  # per window
    window_size: int = field(default=8, metadata={"key": "window"})  # side length in cells
    stage_count: int = field(default=2, metadata={"key": "stages"})

    def __post_init__(self) -> None:
        if not (1 <= self.anchor_count <= 64 and self.window_size in range(2, 33, 2) and 1 <= self.stage_count <= 8):
            raise InputError(
                "ablation out of range: expected 1 to 64 anchors, an even window of 2 to 32, and 1 to 8 stages; "
                f"got anchors={self.anchor_count}, window={self.window_size}, stages={self.stage_count}"
            )
        if self.fixed_assignments and self.anchor_count != 4:
            raise InputError(f"fixed-assignments requires 4 anchors, one per quadrant; got anchors={self.anchor_count}")

    def apply_ablations(self, ablations: Sequence[str]) -> Self:
        """Return a copy with `ablations` applied. An ablation has the form `no-COMPONENT`, `VARIANT` or `SIZE=N`."""
        defaults = {key.replace("_", "-"): value for key, value in serialize_fields(Architecture()).items()}
        choices = [
            f"no-{name}" if default is True else name if default is False else f"{name}=N"
            for name, default in defaults.items()
        ]
        values = serialize_fields(self)
        for ablation in ablations:
            name, separator, size = ablation.partition("=")
            if (f"{name}=N" if separator else name) not in choices or (separator and not size.isdecimal()):
                raise InputError(f"--ablate {ablation}: expected one of {', '.join(choices)}")
            values[name.removeprefix("no-").replace("-", "_")] = int(size) if separator else not name.startswith("no-")
        return deserialize_fields(type(self), values)


PUBLISHED_ARCHITECTURE = Architecture()
