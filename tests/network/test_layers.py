"""The layers with a custom backward pass, compared with torch's."""

import pytest
import torch

from wamcli.network.layers import DepthwiseConv, RMSNorm


@pytest.mark.parametrize("row_count", [6, 9])
def test_depthwise_conv_gradients_match_torch(row_count):
    torch.manual_seed(0)
    layer, x = DepthwiseConv(12, 7), torch.randn(2, row_count, 5, 12, requires_grad=True)
    expected = torch.nn.Conv2d.forward(layer, x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    grad_output, inputs = torch.randn_like(expected), (x, layer.weight, layer.bias)
    torch.testing.assert_close(
        torch.autograd.grad(layer(x), inputs, grad_output), torch.autograd.grad(expected, inputs, grad_output)
    )


def test_rms_norm_gradient_matches_torch():
    x, grad_output = torch.randn(3, 4, 32, requires_grad=True), torch.randn(3, 4, 32)
    expected = torch.nn.functional.rms_norm(x, (32,), eps=1e-5)
    torch.testing.assert_close(
        torch.autograd.grad(RMSNorm(32)(x), x, grad_output), torch.autograd.grad(expected, x, grad_output)
    )
