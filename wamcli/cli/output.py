"""Console output: results on stdout, and notes, warnings and progress on stderr."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

_LOG_INTERVAL_SECONDS = 30


@dataclass
class _Verbosity:
    quiet: bool = False
    verbose: bool = False


VERBOSITY = _Verbosity()


def set_verbosity(quiet: bool, verbose: bool) -> None:
    VERBOSITY.quiet, VERBOSITY.verbose = quiet, verbose


def print_result(text: str) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError:  # The reader closed the pipe. Discard further output, and keep the command's exit code.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def print_json(value: object) -> None:
    print_result(json.dumps(value, allow_nan=False))


def print_note(text: str) -> None:
    if not VERBOSITY.quiet:
        print(text, file=sys.stderr, flush=True)


def print_warning(text: str) -> None:
    """Print to stderr, even with --quiet."""
    print(f"warning: {text}", file=sys.stderr, flush=True)


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Align the first column to the left, and the others to the right."""
    first_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([first_cell.ljust(first_width), *map(str.rjust, cells, widths)]) for first_cell, *cells in rows
    )


@contextmanager
def show_progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a callback for the completed and total counts. A total of 0 means unknown.

    On a terminal it updates a progress bar. Otherwise it prints a line every `_LOG_INTERVAL_SECONDS`.
    """
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    shows_bar = console.is_terminal and not console.is_dumb_terminal and not VERBOSITY.quiet
    start_time = last_log_time = time.monotonic()
    with Progress(
        *Progress.get_default_columns(), MofNCompleteColumn(), console=console, transient=True, disable=not shows_bar
    ) as progress:
        task_id = progress.add_task(label, total=None)

        def update_progress(completed_count: int, total_count: int) -> None:
            nonlocal last_log_time
            progress.update(task_id, completed=completed_count, total=total_count or None)
            if shows_bar or time.monotonic() <= last_log_time + _LOG_INTERVAL_SECONDS:
                return
            last_log_time = time.monotonic()
            line = f"{label}: {completed_count} of {total_count or 'unknown'}"
            if 0 < completed_count < total_count:
                remaining_seconds = (last_log_time - start_time) * (total_count - completed_count) / completed_count
                line += f", about {format_duration(remaining_seconds)} left"
            print_note(line)

        yield update_progress
    print_note(f"{label}: done in {format_duration(time.monotonic() - start_time)}")


def track_progress[Item](items: Sequence[Item], label: str) -> Iterator[Item]:
    """Yield `items`, with the progress display of `show_progress`."""
    with show_progress(label) as on_progress:
        for completed_count, item in enumerate(items):
            on_progress(completed_count, len(items))
            yield item
