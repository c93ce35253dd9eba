"""The selective scan backends, compared with the reference implementation in plain torch."""

import pytest
import torch

from tests.helpers import DEVICES
from wamcli.kernels.scan import run_selective_scan, run_torch_scan


def make_scan_inputs(row_count, column_count, channels=256, batch_size=2, device="cpu"):
    torch.manual_seed(row_count)
    u = torch.randn(batch_size, row_count, column_count, channels)
    delta = torch.randn(u.shape).exp() / 4
    b, c = torch.randn(2, batch_size, row_count, column_count, 8)
    tensors = u, delta, -torch.randn(channels, 8).exp(), b, c, torch.randn(channels), torch.rand(channels)
    return [tensor.to(device).requires_grad_() for tensor in tensors]


def assert_scan_matches_reference(scan, inputs, vertical, tolerance=1e-4):
    float64_inputs = [tensor.detach().double().requires_grad_() for tensor in inputs]
    actual, expected = scan(*inputs, vertical), run_torch_scan(*float64_inputs, vertical)
    torch.testing.assert_close(actual, expected.float(), atol=tolerance, rtol=tolerance)
    grad_output = torch.randn_like(actual)
    expected_gradients = torch.autograd.grad(expected, float64_inputs, grad_output.double(), materialize_grads=True)
    for actual_gradient, expected_gradient in zip(
        torch.autograd.grad(actual, inputs, grad_output, materialize_grads=True), expected_gradients, strict=True
    ):
        torch.testing.assert_close(
            actual_gradient,
            expected_gradient.float(),
            atol=tolerance * (1 + expected_gradient.abs().max().item()),
            rtol=0,
        )


def test_torch_scan_equals_explicit_recurrence():
    u, delta, decay_rate, b, c, skip, separator_delta = inputs = make_scan_inputs(3, 4, channels=5, batch_size=1)
    state, expected = torch.zeros(5, 8), torch.zeros(3, 4, 5)
    for row in range(3):
        for column in range(4):
            cell = 0, row, column
            state = torch.exp(delta[cell][:, None] * decay_rate) * state + torch.outer(delta[cell] * u[cell], b[cell])
            expected[row, column] = state @ c[cell] + skip * u[cell]
        state = state * torch.exp(separator_delta[:, None] * decay_rate)
    torch.testing.assert_close(run_torch_scan(*inputs, False)[0], expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("vertical", [False, True])
@pytest.mark.parametrize("shape", [(1, 1), (5, 7), (18, 3)])
def test_selective_scan_matches_reference_outputs_and_gradients(shape, vertical, device):
    assert_scan_matches_reference(run_selective_scan, make_scan_inputs(*shape, device=device), vertical)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("vertical", [False, True])
def test_mamba_scan_matches_reference(device, vertical):
    pytest.importorskip("mamba_ssm", reason="needs the optional mamba-ssm package")
    from wamcli.kernels.scan_mamba import run_mamba_scan

    assert_scan_matches_reference(run_mamba_scan, make_scan_inputs(5, 7, device=device), vertical)
