import numpy as np
from PIL import Image

from tests.helpers import make_texture
from wamcli.geometry import warp_image


def test_eval_homography_fails_pair_with_wrong_ground_truth(wam, tmp_path):
    image, homography = make_texture(0), np.array([[0.9, 0.1, 5], [-0.05, 1, 9], [1e-4, 0, 1]])
    Image.fromarray(image).save(tmp_path / "1.ppm")
    for image_id, ground_truth in ((2, homography), (3, np.eye(3))):
        Image.fromarray(warp_image(image, homography, (320, 240))).save(tmp_path / f"{image_id}.ppm")
        np.savetxt(tmp_path / f"H_1_{image_id}", ground_truth)
    assert 47 < wam("eval", "homography", tmp_path, "--json").json["auc"]["3"] <= 50
