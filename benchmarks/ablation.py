"""Ablate the context module, the fine stage and match propagation in `balanced`, by the protocol of `wam eval pose`.

python -m benchmarks.ablation DIR [WEIGHTS]
"""

import sys
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from wamcli import Matcher
from wamcli.evaluation.metrics import compute_auc
from wamcli.evaluation.pose import AUC_THRESHOLDS_DEGREES, PosePair, read_pose_set, score_pose
from wamcli.matching.options import MultiPassOptions
from wamcli.matching.stages import StageName

# These variants differ from the full pipeline only on a pair for which it runs this stage.
REMOVED_STAGES: dict[str, StageName] = {"no propagation": "surfaces", "no fine stage": "fine"}


@dataclass(frozen=True)
class PairScore:
    error_degrees: float
    cpu_seconds: float
    stages: list[StageName]


def make_ablated_matchers(matcher: Matcher) -> dict[str, Matcher]:
    """Return the multi-pass `matcher` as "all", then its ablated variants."""
    options = matcher.options
    assert isinstance(options, MultiPassOptions)
    return {
        "all": matcher,
        "no propagation": matcher.with_options(replace(options, propagation=None)),
        "no fine stage": matcher.with_options(replace(options, fine_stage=None)),
        "encoder alone": matcher.with_options(replace(options, fine_stage=None, context_retry=None)),
    }


def score_pair(matcher: Matcher, pair: PosePair) -> PairScore:
    start_time, stages = time.process_time(), list[StageName]()
    images = matcher.prepare_image(pair.images[0]), matcher.prepare_image(pair.images[1])
    matches, _ = matcher.match_images(images, lambda stage, _: stages.append(stage))
    cpu_seconds = time.process_time() - start_time
    matches = matches.transform(*(image.decoded.original_from_pixels for image in images))
    return PairScore(score_pose(pair, matches.points0, matches.points1, 1), cpu_seconds, stages)


def print_scores(variant: str, pairs: list[PosePair], scores: list[PairScore]) -> None:
    errors, errors_by_scene = [score.error_degrees for score in scores], defaultdict(list)
    for pair, error in zip(pairs, errors, strict=True):
        errors_by_scene[pair.scene].append(error)
    aucs = " / ".join(f"{compute_auc(errors, threshold):.1f}" for threshold in AUC_THRESHOLDS_DEGREES)
    cpu_seconds = sum(score.cpu_seconds for score in scores) / len(scores)
    print(f"{variant}: AUC {aucs}, {cpu_seconds:.2f} core-seconds per pair")
    print("   ", ", ".join(f"{scene} {compute_auc(values, 5):.1f}" for scene, values in errors_by_scene.items()))


def main(directory: str, weights: str | None = None) -> None:
    matchers, pairs = make_ablated_matchers(Matcher(weights)), read_pose_set(Path(directory))
    scores_by_variant = defaultdict[str, list[PairScore]](list)
    for pair in pairs:
        full_score = score_pair(matchers["all"], pair)
        for variant, matcher in matchers.items():
            removed_stage = REMOVED_STAGES.get(variant)
            is_unchanged = variant == "all" or (removed_stage and removed_stage not in full_score.stages)
            scores_by_variant[variant].append(full_score if is_unchanged else score_pair(matcher, pair))
    for variant, scores in scores_by_variant.items():
        print_scores(variant, pairs, scores)


if __name__ == "__main__":
    main(*sys.argv[1:])
