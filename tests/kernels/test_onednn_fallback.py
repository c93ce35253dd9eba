"""Probing torch's private oneDNN operators, and the float32 fallback."""

import pytest
import torch

from tests.helpers import make_texture
from wamcli import Matcher
from wamcli.kernels import onednn


@pytest.mark.parametrize("failure_mode", ["removed", "wrong result"])
def test_matcher_falls_back_to_float32_without_onednn_operators(monkeypatch, failure_mode):
    def run_broken_operator(x, *_arguments):
        if failure_mode == "removed":
            raise AttributeError
        return torch.zeros(*x.shape[:-1], 16)

    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    monkeypatch.setattr(torch.ops.onednn, "qlinear_pointwise", run_broken_operator, raising=False)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", run_broken_operator, raising=False)
    probes = onednn.has_int8_operators, onednn.has_linear_operator
    try:
        for probe in probes:
            probe.cache_clear()
        matcher = Matcher(preset="fast", size=256, device="cpu")
        matches = matcher.match(make_texture(0), make_texture(0)[10:])
    finally:
        for probe in probes:
            probe.cache_clear()
    assert matcher.engine.precision == "float32" and matches.inliers.sum() > 200


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="requires an x86 processor"
)
def test_onednn_probes_accept_installed_torch():
    assert onednn.has_int8_operators() and onednn.has_linear_operator(torch.float32)
