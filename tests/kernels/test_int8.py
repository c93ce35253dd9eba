"""The int8 kernels, compared with float32."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from wamcli.kernels import int8
from wamcli.kernels.int8 import QuantizedLinear, QuantizedTensor
from wamcli.kernels.precision import has_onednn, use_precision
from wamcli.network.checkpoint import load_weights
from wamcli.network.model import normalize_image
from wamcli.network.registry import find_weights

pytestmark = pytest.mark.skipif(not has_onednn(), reason="needs an x86 processor with AVX2")
CPU = torch.device("cpu")


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / (expected - expected.flatten(0, -2).mean(0)).norm())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("row_count", [2, 15, 700])
def test_quantize_uses_range_of_each_channel(seed, row_count):
    torch.manual_seed(seed)
    x = (torch.randn(row_count, 83) + 5 * torch.randn(83)) * (3 * torch.randn(83)).exp()
    x[:, :2] = torch.tensor([0.0, -3.0])
    tensor = QuantizedTensor.quantize(x)
    assert (abs(tensor.minimum + tensor.scale * tensor.quantized.numpy() - x.numpy()) <= 0.51 * tensor.scale).all()
    assert (tensor.quantized[:, 2:].amax(0) == 255).all()
    np.testing.assert_allclose(tensor.square_sums, (x * x).sum(0), rtol=1e-4)


def test_approximate_gelu_matches_exact_gelu():
    x = torch.linspace(-30, 30, 6001)[None]
    np.testing.assert_allclose(QuantizedTensor.quantize(x.clone(), gelu=True).mean, functional.gelu(x)[0], atol=3e-4)


@pytest.mark.parametrize("seed", range(3))
def test_quantized_linear_is_accurate_and_unbiased_for_any_channel_scales(seed):
    torch.manual_seed(seed)
    scales = (2 * torch.randn(160)).exp()
    x, weight, bias = (torch.randn(2, 300, 160) + 4) * scales, torch.randn(90, 160) / scales, torch.randn(90)
    actual, expected = QuantizedLinear(QuantizedTensor.quantize(x), weight, bias)[:], functional.linear(x, weight, bias)
    assert compute_relative_error(actual, expected) < 0.02
    assert (actual - expected).mean((0, 1)).abs().max() < 0.002 * expected.std()


def test_quantized_linear_does_not_overflow_at_extreme_values():
    x, weight = torch.tensor([[0.0], [1.0]]).expand(2, 512), torch.tensor([[1.0], [-1.0]]).expand(2, 512)
    torch.testing.assert_close(QuantizedLinear(QuantizedTensor.quantize(x), weight)[:], x @ weight.T, atol=0.01, rtol=0)


def test_convolve_quantized_pads_with_zeros():
    torch.manual_seed(0)
    x, weight, bias = torch.randn(1, 9, 13, 64) - 1, torch.randn(48, 64, 3, 3), torch.randn(48)
    expected = functional.conv2d(x.permute(0, 3, 1, 2), weight, bias, padding=1).permute(0, 2, 3, 1)
    assert compute_relative_error(int8.convolve_quantized(x, weight, bias), expected) < 0.02


@torch.inference_mode()
def test_int8_feature_maps_of_bundled_network_are_close_to_float32(stereo):
    network = load_weights(find_weights(None).path)[0]

    def compute_feature_maps(precision):
        with use_precision(precision, CPU):
            features = [
                network.encode(normalize_image(torch.tensor(pixels[None, :320, :448]))) for pixels in stereo[:2]
            ]
            context_features = network.apply_context(*features)[0]
            return features[0].cells, context_features.cells, network.compute_fine_features(context_features)

    for actual, expected in zip(compute_feature_maps("int8"), compute_feature_maps("float32"), strict=True):
        assert 0 < compute_relative_error(actual, expected) < 0.1
