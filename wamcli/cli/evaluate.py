"""`wam eval` for datasets of pairs. They differ only in their defaults, so one factory makes every command."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wamcli.cli import options
from wamcli.cli.output import format_table, print_json, print_note, print_result, set_verbosity, show_progress
from wamcli.errors import InputError
from wamcli.evaluation.dataset_kinds import DatasetKind
from wamcli.matching.options import check_network_size

if TYPE_CHECKING:
    from wamcli.evaluation.runner import EvaluationResult
    from wamcli.evaluation.size_sweep import SweepResult

_MAX_SCENE_ROW_COUNT = 20  # With more scenes, the table has only the total.


def _make_json_report(result: "EvaluationResult", size: int | None) -> dict[str, object]:
    return result.summarize() | {
        "scenes": result.summarize_scenes(),
        "protocol": result.protocol.description,
        "matcher": result.method_label,
        "size": size,
        "published": result.protocol.published_aucs,
        "seconds_per_pair": result.seconds_per_pair,
        "errors": result.rows,
    }


def _format_report(result: "EvaluationResult", size: int | None) -> str:
    protocol, total, scenes = result.protocol, result.summarize(), result.summarize_scenes()
    summaries = [*(scenes.items() if len(scenes) <= _MAX_SCENE_ROW_COUNT else ()), ("all", total)]
    entries = [(name, summary["pairs"], summary["auc"].values()) for name, summary in summaries]
    entries += [(f"published: {name}", "", aucs) for name, aucs in protocol.published_aucs.items()]
    header = ["scene", "pairs", *(f"AUC@{threshold}" for threshold in protocol.auc_thresholds)]
    rows = [[name, str(pair_count), *(f"{auc:.1f}" for auc in aucs)] for name, pair_count, aucs in entries]
    lines = [format_table([header, *rows]), ""]
    if "precision" in total:
        lines.append(f"Precision: {total['precision']:.1f} % of a pair's matches lie on their true epipolar lines")
    lines.append(f"Protocol: {protocol.description}")
    lines.append(f"Matcher: {result.method_label}, size {size or 'as given'}; {result.seconds_per_pair:.2f} s per pair")
    return "\n".join([*lines, ""])


def _write_recall_plot(path: Path, results: Sequence["SweepResult"], overwrite: bool) -> None:
    from wamcli.visualization.recall import draw_recall

    options.check_plot_path(path, (), overwrite)
    draw_recall(path, {result.label: result.evaluation for result in results})
    print_note(f"Recall plot: {path}")


def make_command(kind: DatasetKind) -> Callable[..., None]:
    default_options = options.MatcherOptions(preset="paper" if kind.is_published else "balanced")
    default_output_directory = Path("wam-eval") if kind.is_published else None

    @options.expand_matcher_options
    def run_eval(
        directory: Annotated[Path, typer.Argument(metavar="DIR", help="The dataset.")],
        output_directory: Annotated[
            Path | None,
            typer.Option(
                "--output", "-o", metavar="DIR", help="Write each pair's error, to resume from, and a recall plot."
            ),
        ] = default_output_directory,
        index_directory: Annotated[
            Path | None,
            typer.Option(
                "--index", metavar="DIR", help="LoFTR's index files, if not in DIR.", hidden=not kind.has_index_files
            ),
        ] = None,
        threshold: Annotated[
            float | None,
            typer.Option(metavar="PX", help="RANSAC threshold, in original pixels.", hidden=kind.is_published),
        ] = kind.default_threshold,
        use_sift: Annotated[
            bool, typer.Option("--sift", help="Score RootSIFT instead, with the same estimator.")
        ] = False,
        overwrite: options.Overwrite = False,
        size: Annotated[
            list[int] | None, typer.Option(metavar="N", help="Side of the network's input, in pixels; can be repeated.")
        ] = None,
        matcher_options: options.MatcherOptions = default_options,
        json: options.Json = False,
        quiet: options.Quiet = False,
        verbose: options.Verbose = False,
    ) -> None:
        set_verbosity(quiet, verbose)
        if threshold is not None and (kind.is_published or not 0 < threshold < math.inf):
            raise InputError(f"--threshold {threshold}: must be a positive number of pixels, for pose or homography")
        for side in size or ():
            check_network_size(side)

        from wamcli.evaluation.datasets import read_dataset

        pairs = read_dataset(kind, directory, index_directory)

        from wamcli.evaluation.size_sweep import SweepOptions, evaluate_sizes

        sweep_options = SweepOptions(
            preset=matcher_options.preset,
            sizes=size or (),
            ransac_threshold=threshold,
            use_sift=use_sift,
            output_directory=output_directory,
        )
        results = []
        for result in evaluate_sizes(
            kind, pairs, sweep_options, lambda side: replace(matcher_options, size=side).load_matcher(), show_progress
        ):
            results.append(result)
            if json:
                print_json(_make_json_report(result.evaluation, result.size))
            else:
                print_result(_format_report(result.evaluation, result.size))
            if result.evaluation.path:
                print_note(f"Errors by pair: {result.evaluation.path}")
        if result_path := results[-1].evaluation.path:
            _write_recall_plot(result_path.with_suffix(".png"), results, overwrite)

    return run_eval
