"""The result of a reconstruction, and the diagnostics derived from it."""

from collections.abc import Iterable
from dataclasses import dataclass

from wamcli.colmap.cameras import CameraAssignment, find_mirrored_images
from wamcli.colmap.mapping import PURE_ROTATION_CAUSE, MappingAttempt
from wamcli.colmap.model import SparseModel
from wamcli.colmap.model_selection import ModelSelection
from wamcli.sfm.view_graph import IndexPair, ViewGraph, find_components

MIN_CONNECTED_INLIER_COUNT = 60  # An image whose best pair has fewer is reported as poorly connected.
MIN_INITIAL_INLIER_COUNT = 100  # COLMAP's incremental mapper starts from a pair with at least this many.


@dataclass(frozen=True, kw_only=True)
class ReconstructionReport:
    assignment: CameraAssignment
    skipped: list[str]  # one message per skipped file
    static_ratios: dict[str, float]  # by name, the ratio of each image that was masked as static
    graph: ViewGraph
    false_links: list[IndexPair]  # the verified pairs that were removed because they join similar structures
    new_pair_count: int  # the pairs that this run matched, and did not read from the store
    track_count: int
    inlier_counts: dict[IndexPair, int]  # of the pairs in the database
    selection: ModelSelection | None  # None if nothing was mapped
    stale_warnings: list[str]  # one for each output of an earlier run that no longer matches the database

    def _get_names(self, image_indices: Iterable[int]) -> list[str]:
        return [self.assignment.records[index].name for index in image_indices]

    @property
    def false_link_names(self) -> list[list[str]]:
        return list(map(self._get_names, self.false_links))

    @property
    def best_attempt(self) -> MappingAttempt | None:
        return self.selection.best if self.selection else None

    @property
    def models(self) -> list[SparseModel]:
        """The written models, largest first."""
        return self.best_attempt.models if self.best_attempt else []

    @property
    def largest_model(self) -> SparseModel | None:
        return self.models[0] if self.models else None

    @property
    def components(self) -> list[list[str]]:
        """The image names of each connected component of the database that has several images, largest first."""
        components = find_components(len(self.assignment.records), self.inlier_counts)
        return [self._get_names(component) for component in components if len(component) > 1]

    def _compute_max_inlier_counts(self) -> list[int]:
        """Return for each image the inlier count of its best pair, or 0 without a pair."""
        counts = [0] * len(self.assignment.records)
        for pair, count in self.inlier_counts.items():
            for image in pair:
                counts[image] = max(counts[image], count)
        return counts

    @property
    def poorly_connected_names(self) -> list[str]:
        counts = self._compute_max_inlier_counts()
        return self._get_names(image for image, count in enumerate(counts) if count < MIN_CONNECTED_INLIER_COUNT)

    @property
    def unregistered_names(self) -> list[str]:
        """The images that are not in the largest model."""
        registered_names = self.largest_model.names if self.largest_model else ()
        return sorted({record.name for record in self.assignment.records}.difference(registered_names))

    @property
    def unregistered_causes(self) -> dict[str, str]:
        """The cause for each image that is in no model, by name."""
        records, rejections = self.assignment.records, self.best_attempt.rejections if self.best_attempt else {}
        registered_names = {name for model in self.models for name in model.names}
        mirrored_records, best_counts = set(find_mirrored_images(records)), self._compute_max_inlier_counts()

        def get_cause(image: int) -> str:
            if records[image] in mirrored_records:
                return "it is stored mirrored"
            if not best_counts[image]:
                return "it matches no other image"
            return rejections.get(image, f"the mapper found no pose; its best pair has {best_counts[image]} inliers")

        return {
            record.name: get_cause(image) for image, record in enumerate(records) if record.name not in registered_names
        }

    def _explain_missing_pairs(self) -> str:
        tried_count, verified_count = len(self.graph.match_counts), len(self.graph.edges)
        if self.static_ratios:
            static_ratio = sum(self.static_ratios.values()) / len(self.static_ratios)
            return (
                f"{static_ratio:.0%} of each image is static, and the rest could not be matched; move the camera,"
                " turn the object in smaller steps, or pass --keep-static if that region belongs to the scene"
            )
        if verified_count:
            return f"the {verified_count} verified pairs share too few tracks; take sharper images, closer together"
        return (
            f"no two images could be matched, in {tried_count} tried pairs;"
            " neighboring images must overlap widely and show textured surfaces"
        )

    def explain_missing_model(self) -> str:
        """Return the measured reason that the database yields no model, and what to try."""
        if not self.selection:
            return self._explain_missing_pairs()
        attempts, pair_count = self.selection.attempts, len(self.inlier_counts)
        causes = [cause for attempt in attempts for cause in attempt.rejections.values()]
        if not attempts or set(causes) == {PURE_ROTATION_CAUSE}:
            return (
                f"pure rotation: the {pair_count} pairs show no parallax, so the camera only turned or stood still;"
                " move it between images. For a flat subject seen head-on, give the focal length with --camera-params"
            )
        mappers = sorted({attempt.mapper for attempt in attempts})
        hint = "try --mapper auto" if len(mappers) == 1 else "give known intrinsics, or move further between images"
        if causes:
            name, cause = next(
                (attempt.assignment.records[image].name, cause)
                for attempt in attempts
                for image, cause in attempt.rejections.items()
            )
            return f"every model failed its check, as for {name}: {cause}; {hint}"
        if (inlier_count := max(self.inlier_counts.values())) < MIN_INITIAL_INLIER_COUNT:
            return f"the best of {pair_count} pairs has only {inlier_count} inliers; take more images, closer together"
        return (
            f"the {' and '.join(mappers)} mapping started from none of the {pair_count} pairs,"
            f" though the best has {inlier_count} inliers and parallax was measured; {hint}"
        )
