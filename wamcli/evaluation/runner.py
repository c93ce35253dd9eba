"""Running a protocol over its pairs. Each pair's result is appended to a file, from which a later run resumes."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from wamcli.errors import InputError
from wamcli.evaluation.cache_key import compute_result_file_name
from wamcli.evaluation.datasets import EvaluationPair
from wamcli.evaluation.methods import MatchingMethod
from wamcli.evaluation.metrics import compute_auc
from wamcli.evaluation.protocols import EvaluationProtocol
from wamcli.io.files import compute_file_digest

SHUFFLE_SEED = 66
ResultRow = dict[str, Any]  # "pair" (its index), "scene", "images", "matches", "seconds", and the protocol's scores


@dataclass(frozen=True)
class EvaluationResult:
    protocol: EvaluationProtocol
    method_label: str
    rows: list[ResultRow]
    path: Path | None  # of the result file

    @property
    def seconds_per_pair(self) -> float:
        return sum(row["seconds"] for row in self.rows) / len(self.rows)

    def summarize(self, scene: str | None = None) -> dict[str, Any]:
        """Return the pair count, the AUCs and any precision (both in percent) of `scene`, or of all scenes."""
        rows = [row for row in self.rows if scene in (None, row["scene"])]
        errors = [row["error"] for row in rows]
        aucs = {str(threshold): compute_auc(errors, threshold) for threshold in self.protocol.auc_thresholds}
        summary: dict[str, Any] = {"pairs": len(rows), "auc": aucs}
        if "precision" in rows[0]:
            summary["precision"] = 100 * float(np.mean([row["precision"] for row in rows]))
        return summary

    def summarize_scenes(self) -> dict[str, dict[str, Any]]:
        return {scene: self.summarize(scene) for scene in dict.fromkeys(row["scene"] for row in self.rows)}


def read_result_rows(path: Path) -> list[ResultRow]:
    """Read the result file, creating it if it is missing. An incomplete last line is removed from the file."""
    with path.open("a+b") as file:
        file.seek(0)
        complete_lines, newline, _ = file.read().rpartition(b"\n")
        file.truncate(len(complete_lines + newline))
    try:
        rows_by_index = {row["pair"]: row for row in map(json.loads, complete_lines.splitlines())}
        return [rows_by_index[index] for index in range(len(rows_by_index))]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path}: is not a valid result file; move or delete it to evaluate again") from None


def run_evaluation(
    protocol: EvaluationProtocol,
    method: MatchingMethod,
    pairs: Sequence[EvaluationPair],
    output_directory: Path | None = None,
    on_progress: Callable[[int, int], None] | None = None,
) -> EvaluationResult:
    """Match and score `pairs`. With an `output_directory`, which must exist, store the rows and reuse stored ones.

    `on_progress` receives the completed and total pair counts.
    """
    rows, path, image_digests = list[ResultRow](), None, {}
    if output_directory:
        image_paths = {image for pair in pairs for image in pair.images}
        image_digests = {image: compute_file_digest(image) for image in image_paths}
        path = output_directory / compute_result_file_name(protocol, method.cache_key, pairs, image_digests)
        rows = read_result_rows(path)
    rng = np.random.RandomState(SHUFFLE_SEED)
    for row in rows:  # Advance the generator, so that a resumed run shuffles like an uninterrupted one.
        rng.permutation(row["matches"])
    for pair in pairs[len(rows) :]:
        if on_progress:
            on_progress(len(rows), len(pairs))
        start_time = time.perf_counter()
        matches = protocol.match(pair, method)
        seconds, permutation = time.perf_counter() - start_time, rng.permutation(len(matches))
        row = {
            "pair": len(rows),
            "scene": pair.scene,
            "images": [image.name for image in pair.images],
            "matches": len(matches),
            "seconds": seconds,
            **protocol.score(pair, matches[permutation] if protocol.shuffles_matches else matches),
        }
        rows.append(row)
        if path:
            for image in pair.images:
                if compute_file_digest(image) != image_digests[image]:
                    raise InputError(f"{image}: changed during this run; run again")
            with path.open("a") as file:
                file.write(json.dumps(row) + "\n")
    return EvaluationResult(protocol, method.label, rows, path)
