import numpy as np
import pytest
import torch

from wamcli.kernels.precision import has_onednn
from wamcli.matching.coarse_filters import apply_filter, propose_matches


@pytest.mark.parametrize("seed", range(8))
def test_filters_against_the_full_matrix(seed):
    torch.manual_seed(seed)
    first, second = torch.randn(40 + seed, 6), torch.randn(55 - seed, 6)
    scores = first @ second.T
    rows = {(i, int(j)) for i, j in enumerate(scores.argmax(1))}
    columns = {(int(i), j) for j, i in enumerate(scores.argmax(0))}
    proposals = propose_matches(first, second)
    pairs = list(zip(proposals.indices0.tolist(), proposals.indices1.tolist(), strict=True))

    def select_pairs(name):
        return [pairs[index] for index in apply_filter(proposals, np.ones(len(pairs), bool), name)]

    assert select_pairs("none") == sorted(rows | columns)
    assert select_pairs("mutual") == sorted(rows & columns)
    selected, confidence = select_pairs("one-to-one"), dict(zip(pairs, proposals.confidence, strict=True))
    assert len({i for i, _ in selected}) == len({j for _, j in selected}) == len(selected)
    for i, j in set(pairs) - set(selected):
        assert any(confidence[a, b] >= confidence[i, j] for a, b in selected if a == i or b == j)


def test_no_match_score_acts_as_dustbin():
    torch.manual_seed(0)
    first, second = torch.randn(20, 6), torch.randn(30, 6)
    scores = torch.nn.functional.pad(first @ second.T, (0, 1, 0, 1), value=4.0)
    expected = (scores.softmax(0) * scores.softmax(1)).sqrt()
    proposals = propose_matches(first, second, 4.0)
    np.testing.assert_allclose(proposals.confidence, expected[proposals.indices0, proposals.indices1], rtol=1e-4)


def test_empty_input_gives_no_proposals():
    assert len(propose_matches(torch.zeros(0, 6), torch.ones(3, 6)).indices0) == 0


@pytest.mark.parametrize("seed", range(3))
def test_bfloat16_scores_give_nearly_the_same_proposals(seed):
    torch.manual_seed(seed)
    first = torch.randn(300, 256)
    first, second = (
        6 * torch.nn.functional.normalize(descriptors) for descriptors in (first, first + torch.randn(300, 256))
    )
    exact, rounded = (propose_matches(first, second, 25.0, name) for name in ("float32", "bfloat16"))
    assert np.array_equal(exact.indices1, rounded.indices1) and np.ptp(exact.confidence) > 0.5
    np.testing.assert_allclose(rounded.confidence, exact.confidence, rtol=0.01)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("precision", "tolerance"), [("bfloat16", 0.01), ("int8", 0.04)])
def test_low_precision_gives_nearly_the_same_proposals(seed, precision, tolerance):
    if precision == "int8" and not has_onednn():
        pytest.skip("needs an x86 processor with AVX2")
    torch.manual_seed(seed)
    first = torch.randn(700, 256)
    noisy_copies = first.repeat(2, 1) + torch.randn(
        1400, 256
    )  # Without close second neighbors, rounding would change nothing.
    first, second = (6 * torch.nn.functional.normalize(descriptors) for descriptors in (first, noisy_copies))
    exact, rounded = (propose_matches(first, second, 25.0, name) for name in ("float32", precision))
    assert np.array_equal(exact.indices1, rounded.indices1) and np.ptp(exact.confidence) > 0.5
    assert 0 < abs(rounded.confidence - exact.confidence).max() < tolerance
