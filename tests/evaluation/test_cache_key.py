from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from wamcli.evaluation import protocols
from wamcli.evaluation.cache_key import compute_result_file_name
from wamcli.evaluation.homography import HomographyPair
from wamcli.evaluation.pose import PosePair

IMAGE_PATHS = Path("1.png"), Path("2.png")
IMAGE_DIGESTS = dict(zip(IMAGE_PATHS, ("digest0", "digest1"), strict=True))
POSE_PAIR = PosePair("scene", IMAGE_PATHS, np.array([np.eye(3), 2 * np.eye(3)]), np.eye(3, 4))
HOMOGRAPHY_PAIR = HomographyPair("scene", IMAGE_PATHS, np.eye(3))


@pytest.mark.parametrize(
    ("protocol", "pair", "expected_name"),
    [
        (protocols.make_pose_protocol(1.0), POSE_PAIR, "pose-6321e2f9a4e4.jsonl"),
        (protocols.make_homography_protocol(3.0), HOMOGRAPHY_PAIR, "homography-6c79499b409e.jsonl"),
        (protocols.make_megadepth_protocol(832), POSE_PAIR, "megadepth-aeffb4d37ee0.jsonl"),
        (protocols.make_scannet_protocol(640), POSE_PAIR, "scannet-d50dbb0b7fcc.jsonl"),
        (protocols.make_hpatches_protocol(480), HOMOGRAPHY_PAIR, "hpatches-2082f82a2cba.jsonl"),
    ],
)
def test_result_file_name_is_that_of_version_1_for_any_description(protocol, pair, expected_name):
    reworded = replace(protocol, description="another description")
    assert compute_result_file_name(reworded, "method", [pair], IMAGE_DIGESTS) == expected_name


def test_result_file_name_changes_with_each_parameter():
    protocol = protocols.make_hpatches_protocol(480)
    variants = [replace(protocol, parameters=protocol.parameters | {key: 7}) for key in protocol.parameters]
    names = {
        compute_result_file_name(variant, "method", [HOMOGRAPHY_PAIR], IMAGE_DIGESTS)
        for variant in [protocol, *variants]
    }
    assert len(names) == len(variants) + 1
