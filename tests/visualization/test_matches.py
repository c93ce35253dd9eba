import numpy as np
import pytest
from PIL import Image

from wamcli import Matches
from wamcli.matching.results import Geometry, Rejection
from wamcli.visualization.matches import draw_matches


@pytest.mark.parametrize("rejection", [None, *Rejection])
def test_draw_matches_legend_has_counts_and_status_within_figure(tmp_path, monkeypatch, rejection):
    figures = []
    monkeypatch.setattr("wamcli.visualization.matches.save_figure", lambda _path, figure: figures.append(figure))
    Image.new("L", (64, 48)).save(image_path := tmp_path / "a.png")
    points = np.random.default_rng(0).uniform(0, 47, (1200, 2))
    inliers = np.arange(1200) < (0 if rejection else 1100)
    geometry = None if rejection else Geometry("homography", np.eye(3))
    reason = rejection and rejection.value
    matches = Matches(points, points, np.ones(1200), inliers, geometry, (64, 48), (64, 48), reason)
    draw_matches(tmp_path / "plot.png", (image_path, image_path), matches)
    legend = figures[0].axes[0].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == (
        ["inliers: 0", "outliers: 1,200", f"not verified: {reason}"]
        if rejection
        else ["inliers: 1,100", "outliers: 100", "verified geometry: homography"]
    )
    assert legend.get_window_extent().width < figures[0].bbox.width
