"""The options of the two pipelines, and the presets. Light enough for `--help` to import."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from wamcli.errors import InputError
from wamcli.matching.stage_options import (
    ContextRetryOptions,
    FineStageOptions,
    OverlapPassOptions,
    PassOptions,
    PlanePassOptions,
    PropagationOptions,
    VerificationOptions,
    ViewSearchOptions,
)

PresetName = Literal["fast", "balanced", "best", "paper"]
FilterName = Literal["none", "mutual", "one-to-one"]
MIN_NETWORK_SIZE, MAX_NETWORK_SIZE = 64, 4096


@dataclass(frozen=True, kw_only=True)
class ReferenceOptions:
    """The published pipeline."""

    network_size: int = 832  # px, the long side of the network's input
    filter: FilterName = "none"
    allows_low_precision: bool = False  # int8 or bfloat16 on the CPU
    max_resolution: int = 1600  # px; used only to align the tracks of a scene
    verification: VerificationOptions = VerificationOptions(method="unaligned")  # noqa: RUF009

    def with_network_size(self, size: int) -> Self:
        return replace(self, network_size=size, max_resolution=max(size, self.max_resolution))

    def for_track_building(self) -> Self:
        return self


@dataclass(frozen=True, kw_only=True)
class MultiPassOptions:
    """Our pipeline. A stage whose options are None does not run."""

    network_size: int  # px, the nominal side of the network's input
    is_size_exact: bool = False  # It is then the long side, even of a strip or a thumbnail.
    max_resolution: int  # px, the nominal side up to which images are decoded for alignment
    filter: FilterName = "mutual"
    allows_low_precision: bool = True  # int8 or bfloat16 on the CPU
    each_pass: PassOptions = PassOptions()  # noqa: RUF009
    view_search: ViewSearchOptions
    overlap_passes: OverlapPassOptions
    context_retry: ContextRetryOptions | None = None
    plane_passes: PlanePassOptions | None = None
    fine_stage: FineStageOptions | None = None
    propagation: PropagationOptions | None = None
    verification: VerificationOptions = VerificationOptions()  # noqa: RUF009

    def with_network_size(self, size: int) -> Self:
        return replace(self, network_size=size, is_size_exact=True, max_resolution=max(size, self.max_resolution))

    def with_context_in_every_pass(self) -> Self:
        """For weights whose encoder was not trained to match alone."""
        return replace(
            self,
            each_pass=replace(self.each_pass, use_context=True),
            view_search=replace(self.view_search, use_context=True),
            context_retry=None,
        )

    def for_reference_weights(self) -> Self:
        """For weights that we cannot measure: our stages only refine the reference's matches or add to them."""
        return replace(
            self,
            filter="none",
            allows_low_precision=False,
            each_pass=replace(self.each_pass, use_reference_stages=True),
            fine_stage=None,
            propagation=None,
            verification=replace(self.verification, method="count"),
        )

    def for_track_building(self) -> Self:
        """For the pairs of a scene, whose matches only guide the tracks, and where other pairs cover a bad view."""
        return replace(
            self,
            each_pass=replace(self.each_pass, align_at_full_resolution=False, target_aligned_density=0.9),
            view_search=replace(self.view_search, rotates_at_equal_scale_only=True),
            overlap_passes=replace(
                self.overlap_passes, target_inlier_count=round(0.6 * self.overlap_passes.target_inlier_count)
            ),
            plane_passes=None,
            propagation=None,
        )


PipelineOptions = MultiPassOptions | ReferenceOptions
# Each further pass finds more of the same repeated windows, so the presets with most passes need more evidence.
_STRICT_VERIFICATION = VerificationOptions(min_significance=1.8, sufficient_significance=3.0, requires_region=True)
PRESETS: dict[str, PipelineOptions] = {
    "fast": MultiPassOptions(
        network_size=512,
        max_resolution=1280,
        view_search=ViewSearchOptions(max_inlier_density=0.5),
        overlap_passes=OverlapPassOptions(max_pass_count=1, target_inlier_count=300),
    ),
    "balanced": MultiPassOptions(
        network_size=560,
        max_resolution=1600,
        view_search=ViewSearchOptions(max_inlier_density=0.3),
        overlap_passes=OverlapPassOptions(max_pass_count=2, target_inlier_count=600),
        context_retry=ContextRetryOptions(),
        plane_passes=PlanePassOptions(max_pass_count=1),
        fine_stage=FineStageOptions(),
        propagation=PropagationOptions(),
        verification=_STRICT_VERIFICATION,
    ),
    "best": MultiPassOptions(
        network_size=896,
        max_resolution=2400,
        each_pass=PassOptions(use_context=True),
        view_search=ViewSearchOptions(max_inlier_density=0.5),
        overlap_passes=OverlapPassOptions(max_pass_count=3, target_inlier_count=3000),
        plane_passes=PlanePassOptions(max_pass_count=2),
        fine_stage=FineStageOptions(),
        propagation=PropagationOptions(),
        verification=_STRICT_VERIFICATION,
    ),
    "paper": ReferenceOptions(),
}


def check_network_size(size: int) -> None:
    if not MIN_NETWORK_SIZE <= size <= MAX_NETWORK_SIZE:
        raise InputError(f"size {size} is out of range; use {MIN_NETWORK_SIZE} to {MAX_NETWORK_SIZE} pixels")
