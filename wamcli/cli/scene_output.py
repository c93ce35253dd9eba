"""Output that the commands for whole scenes have in common."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from wamcli.cli.output import format_duration, print_note, print_warning

if TYPE_CHECKING:
    from wamcli.colmap.reconstruction_report import ReconstructionReport
    from wamcli.sfm.progress import MatchingPlan

MAX_LISTED_NAME_COUNT = 8
ReportLine = tuple[str, str | None]  # a label and its text


def abbreviate_names(names: Sequence[str]) -> str:
    omitted_count = len(names) - MAX_LISTED_NAME_COUNT
    return ", ".join(names[:MAX_LISTED_NAME_COUNT]) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def format_report(lines: Sequence[ReportLine]) -> str:
    """Align the texts after their labels. A line without text is omitted."""
    label_width = max(len(label) for label, text in lines if text) + 2
    return "\n".join(f"{label:{label_width}}{text}" for label, text in lines if text)


def print_matching_plan(plan: "MatchingPlan") -> None:
    stored = f", {plan.stored_pair_count:,} of them stored" if plan.stored_pair_count else ""
    growth = "; poorly connected images and loop closures may add more" if plan.may_grow else ""
    print_note(f"{plan.pair_count:,} pairs to match{stored}: about {format_duration(plan.estimated_seconds)}{growth}")


def print_reconstruction_warnings(report: "ReconstructionReport") -> None:
    from wamcli.colmap.cameras import find_mirrored_images

    for message in report.skipped:
        print_warning(f"skipped {message}")
    for message in report.assignment.warnings:
        print_warning(message)
    for record in find_mirrored_images(report.assignment.records):
        print_warning(f"{record.path}: is stored mirrored, so it cannot be registered with the others; save it upright")
    for message in report.stale_warnings:
        print_warning(message)
