"""Retrieval by our features and by DINOv2-small, with all training images as distractors.

    python -m benchmarks.retrieval TRAINING_DIRECTORY SCENE... [--only wam|dinov2]

Every fourth image of each scene is indexed, and the others are queries, unchanged and with simulated night. Each
webcam's brightest image is indexed too, and its two darkest are queries. Recall@20 is the ratio of queries with an
image of the same scene among their first 20 results. DINOv2 needs the `transformers` package.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import torch

from benchmarks.localization import MAP_INTERVAL, simulate_night
from wamcli.io.discovery import find_images
from wamcli.io.image_records import read_image_record
from wamcli.io.images import read_image
from wamcli.localization.options import LocalizationOptions
from wamcli.matching.matcher import Matcher
from wamcli.network.model import normalize_image
from wamcli.sfm.options import RetrievalOptions
from wamcli.sfm.resources import open_resources
from wamcli.sfm.retrieval import RetrievalIndex, retrieve_images


def rank_with_wam(image_paths: Sequence[Path], query_paths: Sequence[Path]) -> list[list[int]]:
    records, queries = ([read_image_record(path.name, path) for path in paths] for paths in (image_paths, query_paths))
    with tempfile.TemporaryDirectory() as directory, open_resources(Matcher(), Path(directory)) as (store, cache, _):
        cache.preload_retrieval_features(records)
        index = RetrievalIndex.build(records, cache, RetrievalOptions())
        return [retrieve_images(index, query, LocalizationOptions().shortlist_size, store, cache) for query in queries]


@torch.inference_mode()
def rank_with_dinov2(image_paths: Sequence[Path], query_paths: Sequence[Path]) -> list[list[int]]:
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small", dtype=torch.bfloat16).eval()

    def compute_descriptor(path: Path) -> torch.Tensor:
        pixels = cv2.resize(read_image(path, 448).pixels, (224, 224), interpolation=cv2.INTER_AREA)
        batch = normalize_image(torch.from_numpy(pixels)).permute(2, 0, 1)[None].bfloat16()
        class_token = model(batch).pooler_output[0].float()
        return class_token / class_token.norm()

    descriptors = torch.stack(list(map(compute_descriptor, image_paths)))
    return [(descriptors @ compute_descriptor(path)).argsort(descending=True).tolist() for path in query_paths]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("training", type=Path)
    parser.add_argument("scenes", type=Path, nargs="+")
    parser.add_argument("--only", choices=["wam", "dinov2"])
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    training_paths = [path for path in find_images(arguments.training) if path.suffix == ".webp"]
    image_paths = [path for path in training_paths if path.parents[1].name != "aligned"]
    queries = []  # (condition, the directory of the correct results, path)
    with tempfile.TemporaryDirectory() as directory:
        for webcam in sorted((arguments.training / "aligned").iterdir()):
            paths = sorted(find_images(webcam), key=lambda path: read_image(path, 64).pixels.mean())
            image_paths.append(paths[-1])
            queries += [("real night", webcam, path) for path in paths[:2]]
        for scene in arguments.scenes:
            paths = find_images(scene / "images")
            image_paths += paths[::MAP_INTERVAL]
            for path in sorted(set(paths) - set(paths[::MAP_INTERVAL])):
                night_path = Path(directory, f"{len(queries)}.jpg")
                cv2.imwrite(str(night_path), simulate_night(cv2.imread(str(path)), rng))
                queries += [("plain", path.parent, path), ("simulated night", path.parent, night_path)]
        for method, rank_images in {"wam": rank_with_wam, "dinov2": rank_with_dinov2}.items():
            if arguments.only not in (None, method):
                continue
            hits: dict[str, list[bool]] = {}
            rankings = rank_images(image_paths, [path for _, _, path in queries])
            for (condition, expected_directory, _), ranking in zip(queries, rankings, strict=True):
                is_hit = any(image_paths[index].parent == expected_directory for index in ranking[:20])
                hits.setdefault(condition, []).append(is_hit)
            recalls = {condition: f"{sum(values)} of {len(values)}" for condition, values in hits.items()}
            print(f"{method}, {len(image_paths)} images:", recalls)


if __name__ == "__main__":
    main()
