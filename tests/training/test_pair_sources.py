from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from tests.training.training_data import VIEW_ANGLES
from wamcli import InputError
from wamcli.geometry import is_inside, make_pixel_grid
from wamcli.training.batches import sample_batch
from wamcli.training.datasets import load_pair_sources
from wamcli.training.pair_sources import AlignedPairs, CopyPastePairs, HomographyPairs, NovelViewPairs, PairMixture
from wamcli.training.posed_scene import PosedScene


@pytest.mark.parametrize("kind", ["homography", "aligned", "novel_view", "posed", "stereo", "copy_paste"])
def test_source_correspondences_agree_with_the_pixels(training_directory, scene_labels, kind, monkeypatch, tmp_path):
    monkeypatch.setattr("wamcli.training.pairs.augment_photometric", lambda _rng, pixels, _strength: pixels)
    source = {
        "homography": HomographyPairs(sorted((training_directory / "unrelated").iterdir())),
        "aligned": AlignedPairs([sorted((training_directory / "aligned" / "camera").iterdir())]),
        "novel_view": NovelViewPairs([training_directory / "depth" / "a.jpg"]),
        "posed": PosedScene(training_directory, scene_labels, None),
        "stereo": PosedScene(training_directory, scene_labels, tmp_path),
        "copy_paste": CopyPastePairs(PairMixture([(PosedScene(training_directory, scene_labels, None), 1)])),
    }[kind]
    rng, correlations = np.random.default_rng(0), []
    for pair in filter(None, (source.sample_pair(rng, 192) for _ in range(8))):
        for index in (0, 1):
            warp = pair.transfer_points(index, make_pixel_grid((192, 192)))
            is_covisible = is_inside(warp, (192, 192))
            warped = cv2.remap(pair.images[1 - index], np.nan_to_num(warp).astype(np.float32), None, cv2.INTER_LINEAR)
            expected = pair.images[index][is_covisible]
            correlations.append(np.corrcoef(warped[is_covisible].ravel(), expected.ravel())[0, 1])
    assert len(correlations) >= 8
    assert np.median(correlations) > 0.96


def test_preload_computes_every_depth_map(training_directory, label_directory, tmp_path, monkeypatch):
    mixture, _ = load_pair_sources(training_directory, label_directory, [], tmp_path)
    mixture.preload(2)
    assert len(list(tmp_path.iterdir())) == len(VIEW_ANGLES)
    monkeypatch.delattr(PosedScene, "_load_stereo_depth")
    first, second = (
        sample_batch(np.random.default_rng(seed), mixture, 128, 4, True).to_tensors("cpu") for seed in (0, 1)
    )
    assert [tensor.shape for tensor in first] == [tensor.shape for tensor in second]


def test_mixture_without_usable_pairs_raises_input_error():
    empty_source = SimpleNamespace(sample_pair=lambda _rng, _size: None)
    with pytest.raises(InputError, match="overlap enough"):
        PairMixture([(empty_source, 1)]).sample_pair(np.random.default_rng(0), 64)
